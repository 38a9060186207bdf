"""Keeps code that prints without end from filling the kernel's memory.

Invariant: the front end is sent all that is printed. Beyond a large burst the writer waits, and
only IPython's own copy of a cell's text is ever cut short.

A stream shows each write to its ``echo`` first, on the writer's thread. Wrapping ``write`` instead
would not last, as IPython replaces that for each cell and then puts back what it found.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ipykernel.iostream import OutStream

from nbcancel._util import Patches, RateLimit, debug
from nbcancel.cancel import frames
from nbcancel.steps import current_step

BURST = 32 << 20
PER_SECOND = 1 << 20
KEPT_IN_HISTORY = 16 << 20

# Characters that are written between two looks at the clock, and at the history.
_CHUNK = 16 << 10
_BETWEEN_TRIMS = 256 << 10
_POLL_SECONDS = 0.02
# What an entry of the history weighs beside its text.
_ENTRY = 400
_CUT = f"[nbcancel: the history keeps only a cell's last {KEPT_IN_HISTORY >> 20} MiB of text]\n"
_SLOWED = (
    f"nbcancel: after {BURST >> 20} MiB of text in a burst, printing is slowed to "
    f"{PER_SECOND >> 20} MiB a second. Nothing is left out; a file would be faster.\n"
)


class Pace:
    """Slows the writers of stdout and stderr, with one allowance for all threads."""

    def __init__(self, shell: Any) -> None:
        self.uncharged = 0
        self._shell = shell
        self._streams = {each for each in (sys.stdout, sys.stderr) if isinstance(each, OutStream)}
        self._limit = RateLimit(PER_SECOND, BURST)
        self._untrimmed = 0
        self._has_told = False
        self._cancelled_step = 0

    def start(self, patches: Patches) -> None:
        for stream in self._streams:
            patches.replace(stream, "echo", _Echo(self, stream.echo))

    def renew(self) -> None:
        """Each cell has the whole burst."""
        self._limit.reset()
        self._has_told = False

    @frames.transparent
    def wait_and_charge(self) -> None:
        """Wait for what was written earlier, so that one large write is not itself held up."""
        size, self.uncharged = self.uncharged, 0
        while self._must_wait():
            time.sleep(_POLL_SECONDS)
        self._charge(size)

    def _must_wait(self) -> bool:
        if not self._limit.delay or not _may_wait():
            return False
        step = current_step()
        if step and step.manager.is_cancelled and step.id != self._cancelled_step:
            self._cancelled_step = step.id
            self._limit.reset(PER_SECOND)  # room to clean up
            return False
        if not self._has_told:
            self._has_told = True
            debug("slowing the output")
            for stream in self._streams:
                if stream.name == "stderr":
                    stream.write(_SLOWED)
        return True

    def _charge(self, size: int) -> None:
        self._limit.charge(size)
        self._untrimmed += size
        if self._untrimmed > _BETWEEN_TRIMS:
            self._untrimmed = 0
            # IPython 9 records each write, for %notebook. It counts a cell before or after it runs.
            by_cell = getattr(self._shell.history_manager, "outputs", {})
            for number in (self._shell.execution_count - 1, self._shell.execution_count):
                with contextlib.suppress(AttributeError, LookupError, TypeError):
                    _trim(by_cell.get(number, []))


class _Echo:
    """A stream's ``echo``, which counts what is written."""

    def __init__(self, pace: Pace, replaced: Any) -> None:
        self.replaced = replaced
        self.flush: Callable[[], object] = replaced.flush if replaced else lambda: None
        self._pace = pace

    @frames.transparent
    def write(self, text: str) -> None:
        pace = self._pace
        pace.uncharged += len(text)
        if pace.uncharged > _CHUNK:
            pace.wait_and_charge()
        if self.replaced:
            self.replaced.write(text)


def _may_wait() -> bool:
    """Never on a thread that sends the output or serves Stop, and never out of a cancel's reach."""
    writer = sys._getframe(2)
    thread = threading.current_thread()
    is_kernels_own = thread.name in ("IOPub", "Control", "Shell channel")
    return not is_kernels_own and frames.is_interruptible(writer)


def _trim(outputs: list[Any]) -> None:
    """Join the pieces of each text and drop the oldest, while other threads may be appending."""
    room = KEPT_IN_HISTORY
    for index in reversed(range(len(outputs))):
        if (pieces := outputs[index].bundle.get("stream")) is None:
            continue
        count = len(pieces)
        small = (at for at in range(count) if len(pieces[at]) < _CHUNK and pieces[at] != _CUT)
        fresh = next(small, count)
        pieces[fresh:count] = ["".join(pieces[fresh:count])] * (fresh < count)
        room -= _ENTRY
        for at in reversed(range(len(pieces))):
            if room < 0:
                pieces[: at + 1] = [_CUT]
                outputs[:index] = [out for out in outputs[:index] if "stream" not in out.bundle]
                return
            room -= len(pieces[at])
