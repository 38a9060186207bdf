"""The debug log, in which every process of ours says what it decided and why.

``NBCANCEL_LOG=FILE`` turns it on. Users attach it to bug reports, so a line must never hold a
variable's value. That rules out an exception's message and a cell's text too, as either may quote
one. Names, numbers, types and places in the code are fine.

It does not go through ``logging``: the notebook's own handlers would show the lines, and its locks
are unsafe in a signal handler or a fork. The file is opened for each line, as a snapshot is cut off
from open descriptors.
"""

from __future__ import annotations

import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable

VARIABLE = "NBCANCEL_LOG"

if os.environ.get(VARIABLE):  # the notebook and its workers may change their folder
    os.environ[VARIABLE] = os.path.abspath(os.environ[VARIABLE])


def debug(message: str, *args: object) -> None:
    """Append ``message % args`` to the log, if there is one. Any thread may call this."""
    if not (path := os.environ.get(VARIABLE)):
        return
    now, module = time.time(), sys._getframe(1).f_globals["__name__"].removeprefix("nbcancel.")
    stamp = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
    try:
        with open(path, "a", encoding="utf-8", errors="replace") as file:
            file.write(f"{stamp} [{os.getpid()}] {module}: {message % args}\n")
    except OSError as error:
        del os.environ[VARIABLE]
        warnings.warn(f"nbcancel: {VARIABLE} is ignored: {error}", RuntimeWarning, stacklevel=1)


def describe_error(error: BaseException) -> str:
    """An error as the log may show it: its type, where it was caught and where it was raised."""
    stack = list(traceback.walk_tb(error.__traceback__))
    places = (f"{f.f_globals.get('__name__')}:{line}" for f, line in stack[:1] + stack[1:][-1:])
    return f"{type(error).__name__} at {' from '.join(places) or 'an unknown place'}"


class suppress_and_log:
    """A block that swallows any ``Exception``, and logs it. For calls into code that we do not
    control, where going on without the result is right."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception) and VARIABLE in os.environ:
            debug("ignored %s", describe_error(error))
        return isinstance(error, Exception)


def report_failure(what: str, error: BaseException) -> None:
    """Show the user a fault that has no caller to be raised in."""
    debug("failed with %s", describe_error(error))
    logging.getLogger("nbcancel").error("nbcancel: %s failed", what, exc_info=error)


def call_and_log(callback: Callable[..., object], *args: object) -> None:
    """Call one of several callbacks, so that its failure is shown and skips no other."""
    try:
        callback(*args)
    except BaseException as error:
        report_failure(f"the callback {callback!r}", error)
