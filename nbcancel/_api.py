"""The public names. The package imports this on the first use of one."""

from .adapters.registry import Adapter, register_adapter
from .core.ambient import checkpoint, context
from .core.blocks import shield, timeout
from .core.errors import Cancelled, DeadlineExceeded, DeviceLost, SessionClosed, StepCancelled
from .core.manager import CancellationManager
from .core.partial import PartialRun
from .core.step import Step
from .core.waiting import Queue, track
from .devices.hooks import on_reset
from .devices.session import Session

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
