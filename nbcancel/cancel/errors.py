"""The errors that users see."""

from __future__ import annotations

import concurrent.futures

from nbcancel._util import suppress_and_log


class Cancelled(KeyboardInterrupt):
    """Raised inside work that has been asked to stop. ``except Exception`` lets it by."""

    __module__ = "nbcancel"


class StepCancelled(concurrent.futures.CancelledError):
    """Raised to a caller that waited for a cancelled step and was not itself cancelled."""

    __module__ = "nbcancel"


class DeadlineExceeded(TimeoutError):
    """Raised to the caller once work that ran out of time has stopped."""

    __module__ = "nbcancel"


class DeviceLost(RuntimeError):
    """A worker crashed, or a value that lived in it is gone."""

    __module__ = "nbcancel"


class KernelCrashed(RuntimeError):
    """What a plain cell ends with if the kernel's process has died under it."""


class SessionClosed(RuntimeError):
    """The session was used after ``close()``."""

    __module__ = "nbcancel"


def summarize(error: BaseException) -> str:
    """The error's type and first line, even if its ``__str__`` is broken."""
    lines = []
    with suppress_and_log():
        lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
