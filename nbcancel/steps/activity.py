"""What a running step is doing just now. It is found out only when a panel asks."""

from __future__ import annotations

import linecache
import os
import re
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from nbcancel._util.cell_source import CellSource, magics_body
from nbcancel.cancel import Scope, describe_children, frames, interrupts, tasks

_SILENCE_SECONDS = 1.5
_LONGEST_SOURCE = 200
# What IPython makes of a magic, and what the user had typed.
_MAGICS = {
    r"run_line_magic\('(\w+)', ['\"](.*)['\"]\)": r"%\1 \2",
    r"run_cell_magic\('(\w+)'.*": r"%%\1",
    r"(?:system|getoutput)\(['\"](.*)['\"]\)": r"!\1",
}


class Activity(NamedTuple):
    """Where a step is in its code."""

    #: The innermost line of the user's own code, as in "line 3 in train", and its text.
    place: str = ""
    source: str = ""
    #: The library function that this line has called.
    library: str = ""
    #: Its threads and processes, if they were asked for.
    children: tuple[str, ...] = ()
    #: Its process runs no Python, so all this is as it was last seen.
    is_stale: bool = False
    #: Whether it has responded to a cancel. None is no news.
    has_responded: bool | None = None


def of_scope(scope: Scope, with_children: bool) -> Activity:
    if scope.task and not tasks.is_executing(scope.task):
        stack = list(tasks.suspended_frames(scope.task.get_coro()))[::-1]
    else:
        stack = list(frames.outwards(interrupts.top_frame(scope.thread_id)))
    calls, library = _position(stack)
    del stack  # or its frames would keep their variables alive meanwhile
    children = tuple(describe_children(scope)) if with_children else ()
    return _at(calls)._replace(library=library, children=children)


def before(statement: CodeType) -> Activity:
    """That of this thread as it begins the statement."""
    first_line = min((line for *_, line in statement.co_lines() if line), default=0)
    calls, _ = _position(list(frames.outwards(sys._getframe(1))))
    return _at([*calls, (statement, first_line)])


def _at(calls: list[tuple[CodeType, int]]) -> Activity:
    """The activity of being at the last of these lines, each of which has called the next.

    A cell magic compiles its body apart, so the lines of that are counted on from the magic's.
    """
    seen, body, body_file, above = Activity(), None, None, 0
    for code, line in calls:
        file = code.co_filename
        function = code.co_qualname.rpartition(".")[2]  # IPython 7 changes a cell's co_name
        source = linecache.getline(file, line)
        if body and body_file is None and function == "<module>":
            body_file = file
        # What %%time has defined has the same file name as in any other cell.
        if body and file == body_file and (function == "<module>" or source):
            below, source = body.line(line)
            line = above + below
        elif file.startswith("<") and not source:  # the line that has called it says more
            continue
        if line:
            seen = _describe(file, line, function, source)
        if text := magics_body(code):
            body, body_file, above = CellSource(text), None, line
    return seen


def _describe(file: str, line: int, function: str, source: str) -> Activity:
    place = f"line {line}" if function == "<module>" else f"line {line} in {function}"
    if os.path.isfile(file) and "ipykernel_" not in file:
        place = f"{os.path.basename(file)}, {place}"
    source = source.strip()[:_LONGEST_SOURCE]
    for translated, typed in _MAGICS.items():
        source = re.sub(rf"get_ipython\(\)\.{translated}", typed, source)
    return Activity(place, source)


class Inquiry:
    """Asks another process, one question at a time, as that may read none for hours."""

    def __init__(self, ask: Callable[[bool], None], *, is_local: bool) -> None:
        self._latest = Activity()
        self._ask = ask
        self._asked_at = 0.0
        self._is_local = is_local  # so that silence means native code, and not the network

    @property
    def latest(self) -> Activity:
        """What it has said last. A part that it leaves out stays as it was."""
        return self._latest

    @latest.setter
    def latest(self, news: Activity) -> None:
        old = self._latest
        if old.place and not news.place:  # as between statements
            news = news._replace(place=old.place, source=old.source, library="")
        if news.has_responded is None:
            news = news._replace(has_responded=old.has_responded)
        self._latest = news

    def __call__(self, with_children: bool) -> Activity:
        now = time.monotonic()
        if not self._asked_at:
            self._asked_at = now
            self._ask(with_children)
        elif self._is_local and now - self._asked_at > _SILENCE_SECONDS:
            return self.latest._replace(library="", is_stale=True)
        return self.latest

    def hear(self, answer: Activity) -> None:
        self.latest, self._asked_at = answer, 0.0


def _position(stack: list[FrameType]) -> tuple[list[tuple[CodeType, int]], str]:
    """The user's lines, outermost first, and the library function that the last has called."""
    library, calls = "", []
    for frame in frames.of_the_work(stack):
        code = frame.f_code
        if not (frames.is_library_file(code.co_filename) or code.co_filename == "<string>"):
            calls.append((code, frame.f_lineno or 0))
        if calls:
            continue
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "importlib":
            library = "an import"
        elif package in ("IPython", "ipykernel"):
            library = ""
        elif "<" not in code.co_qualname and not code.co_name.startswith("_"):  # no wrapper
            library = f"{package}.{code.co_qualname}"
    return calls[::-1], library
