"""Puts into words why a kernel has ended, and tells the front ends if none takes its place."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
from typing import Any, NamedTuple

from nbcancel._util import format_bytes
from nbcancel.cancel import KernelCrashed

from .cell import WatchedCell
from .processes import UNKNOWN_STATUS
from .relay import Relay, error_answer

_CAUSES = {
    "SIGSEGV": "native code used memory that it does not own, or overflowed its stack",
    "SIGABRT": "native code gave up after a failed check or an uncaught C++ exception",
    "SIGBUS": "a memory-mapped file was cut short, or its disk or /dev/shm is full",
    "SIGILL": "a library was built for another processor",
    "SIGFPE": "native code divided an integer by zero",
    "SIGKILL": "memory ran out, or a program killed it",
}
_KILLED = "another program, or the cell itself, sent that signal"
_EXITED = "native code called exit(), or Python code os._exit()"
# What faulthandler calls them.
_FATAL = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MAGICS_BODY = re.compile("^<timed |/ipykernel_")
_LONGEST_REPORT = 1 << 16

NO_SNAPSHOT = "there was no backup of them"
RECOVERY_FAILED = "the recovery failed too"
LOADED_LATE = "nbcancel was loaded too late to survive this"


#: A file, a line and a function.
Frame = tuple[str, str, str]


class Loss(NamedTuple):
    """Why a kernel has ended, and its exit status, which is negative for a signal."""

    error: BaseException
    status: int


class CrashReport:
    """What the kernel's faulthandler has written to the crash pipe."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self.pipe, self._text = pipe, ""

    def read(self) -> bool:
        """Take what has come. False once nobody can write any more."""
        try:
            while data := os.read(self.pipe, _LONGEST_REPORT):
                self._text = (self._text + data.decode(errors="replace"))[-_LONGEST_REPORT:]
        except BlockingIOError:
            return True
        return False

    def clear(self) -> None:
        self._text = ""

    def crash(self) -> int | None:
        """The signal that it is about, if any."""
        said = (name for words, name in _FATAL.items() if f"Python error: {words}" in self._text)
        return next((signal.Signals[name] for name in said), None)

    def frames(self) -> list[Frame]:
        """Those of the failing thread, innermost first."""
        _, found, rest = self._text.rpartition("Stack (most recent call first):")
        return _FRAME.findall(rest.partition("\n\n")[0]) if found else []


def out_of_memory(cell: WatchedCell) -> Loss:
    watch = cell.memory
    limit, reached, began = map(format_bytes, (watch.worst.limit, watch.peak, watch.at_start))
    headline = f"Cell [{cell.start.number}] ran out of memory {cell.place()}".rstrip()
    figures = f"The limit is {limit}. The kernel had grown from {began} to {reached}."
    if (others := watch.worst.limit - watch.worst.room - watch.peak) > watch.worst.reserve:
        figures += f" Other processes held {format_bytes(others)}."
    return Loss(MemoryError(f"{headline}\n{figures}"), -signal.SIGKILL)


def explain(status: int | None, report: CrashReport, cell: WatchedCell | None, file: str) -> Loss:
    """``status`` is None if it is not known. ``file`` is what the cell's code goes by."""
    if status == UNKNOWN_STATUS:
        status = -crash if (crash := report.crash()) else None
    if cell and status in (None, -signal.SIGKILL) and cell.memory.has_system_killed():
        return out_of_memory(cell)
    if status is None:
        how, cause = (
            "its process ended",
            "it was killed, C code called exit(), or a thread overflowed its stack",
        )
    elif status < 0:
        how = _signal_name(-status)
        cause = _CAUSES.get(how, _KILLED)
    else:
        how, cause = f"exit status {status}", _EXITED
    frames, in_cell = report.frames(), None
    if cell:
        in_cell, place = _place_in(cell, file, frames)
        lines = [f"Cell [{cell.start.number}] crashed ({how}) {place}".rstrip()]
    else:
        lines = [f"The kernel crashed ({how}) while no plain cell was running."]
    if frames and frames[0] is not in_cell:
        path, number, function = frames[0]
        source = "a cell" if "/ipykernel_" in path else "/".join(path.split("/")[-2:])
        lines.append(f"It was in {function}, at line {number} of {source}.")
    lines.append(f"Most likely {cause}.")
    return Loss(KernelCrashed("\n".join(lines)), 1 if status is None else status)


def announce(
    error: BaseException, why: str, number: int | None, relay: Relay, last_cell: dict[str, Any]
) -> None:
    """Tell the user and Jupyter's log that the kernel is dead, and answer every request."""
    headline, *causes = str(error).split("\n")
    fate = f"The kernel has died, and your variables are lost: {why}. Run your cells again."
    error = type(error)("\n".join([headline, fate, *causes]))
    with contextlib.suppress(OSError):
        print(f"nbcancel: {error}", file=sys.stderr, flush=True)
    requests = relay.requests.on("shell")
    cells = (each for each in requests if each.is_cell and not (each.is_idle or each.is_answered))
    running = next((each for each in cells if not each.subshell), None)
    if running is None:
        relay.publish("stream", {"name": "stderr", "text": f"nbcancel: {error}\n"}, last_cell)
    for request in requests:
        is_queued = request.is_cell and not request.is_busy and request is not running
        relay.finish(request, {"status": "aborted"} if is_queued else error_answer(error, number))


def _place_in(cell: WatchedCell, file: str, frames: list[Frame]) -> tuple[Frame | None, str]:
    """The innermost frame of the cell's own code, and where that is."""
    for frame in frames:
        path, line, function = frame
        is_top = function.startswith(("<module>", "<cell line:"))  # the latter is IPython 7's
        is_body = cell.source.has_magic and is_top and _MAGICS_BODY.search(path)
        if path == file or is_body:
            return frame, cell.source.place(int(line), int(line), in_body=path != file)
    return None, cell.place()


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
