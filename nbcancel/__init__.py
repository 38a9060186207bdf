"""Stop always stops, Reset really resets, and your variables stay.

In a notebook, run ``%load_ext nbcancel``. In a script, make a ``Session``.
"""

from __future__ import annotations

import sys as _sys
from typing import Any as _Any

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

__version__ = "0.1.0"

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
    "get_session",
    "on_reset",
    "register_adapter",
    "shield",
    "timeout",
    "track",
]


def get_session() -> Session:
    """The notebook's session."""
    loader = _sys.modules.get("nbcancel.extension.loader")
    session: Session | None = loader.loaded_session() if loader else None
    if session is None:
        raise RuntimeError(
            "there is no notebook session in this process: run %load_ext nbcancel first, "
            "or make your own with nbcancel.Session()"
        )
    return session


def load_ipython_extension(shell: _Any) -> None:
    """Called by ``%load_ext nbcancel``."""
    from .extension import loader

    loader.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    """Called by ``%unload_ext nbcancel``."""
    from .extension import loader

    loader.unload()
