"""Stop always stops, Reset really resets, and your variables stay.

In a notebook, where ``%steps?`` and the like tell more::

    %load_ext nbcancel   Stop now ends the cell and all that it started; press twice for native code
    %steps               the panel, whose buttons work while a cell runs
    %%timeout 30s        a cell with a deadline
    %%step               a cell in a worker process; with --background, see %wait and %cancel
    %take                what a forced cell had made before it stuck
    %devices             the workers and what they hold
    %reset_devices       replace them; --deep also resets a framework in the kernel itself

``get_session()`` gives the notebook's session. In a script, make a ``Session``.
"""

from __future__ import annotations

import sys as _sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from typing import Any as _Any

    from ._api import *  # noqa: F403
    from ._version import __version__ as __version__
    from .devices.session import Session
del TYPE_CHECKING

__all__ = [  # noqa: F405
    "Adapter", "BlockedCall", "CancellationManager", "Cancelled", "DeadlineExceeded", "DeviceLost",
    "PartialRun", "Query", "Queue", "ServerAdapter", "Session", "SessionClosed", "Step",
    "StepCancelled", "Stoppable", "checkpoint", "context", "get_session", "on_reset",
    "register_adapter", "shield", "timeout", "track",
]  # fmt: skip


def __getattr__(name: str) -> _Any:
    if name == "__version__":
        from ._version import __version__

        return __version__
    if name not in __all__:
        raise AttributeError(f"module 'nbcancel' has no attribute {name!r}")
    from . import _api

    globals().update({public: getattr(_api, public) for public in _api.__all__})
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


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
