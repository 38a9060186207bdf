"""The public names. The package imports this on the first use of one."""

from .adapters.registry import Adapter, register_adapter
from .cancel import (
    CancellationManager,
    Cancelled,
    DeadlineExceeded,
    DeviceLost,
    Queue,
    SessionClosed,
    StepCancelled,
    checkpoint,
    shield,
    timeout,
    track,
)
from .cancel.context import context
from .devices.reset_hooks import on_reset
from .devices.session import Session
from .steps import PartialRun, Step

__all__ = [
    "Adapter",
    "CancellationManager",
    "Cancelled",
    "DeadlineExceeded",
    "DeviceLost",
    "PartialRun",
    "Queue",
    "Session",
    "SessionClosed",
    "Step",
    "StepCancelled",
    "checkpoint",
    "context",
    "on_reset",
    "register_adapter",
    "shield",
    "timeout",
    "track",
]
