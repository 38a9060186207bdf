"""The one counter of presses of Stop, and what the user is told when one is not enough."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from .state import Level

#: A press this soon after one that counted does not, so this is also when to ask for a second.
PRESS_SECONDS = 0.5

#: The ways to force, as the advice puts them.
AGAIN, BUTTON = "press Stop again, or Force stop,", "press Force stop"


class Presses:
    """The presses aimed at one step. Each asks for one level more than the one before."""

    def __init__(self, apart: float = PRESS_SECONDS) -> None:
        self.level = Level.NONE
        self._apart = apart
        self._last = -math.inf

    def count(self, reached: int = Level.NONE) -> bool:
        """Note a press, and say whether it counts. The Cancel button has ``reached`` that level."""
        if (now := time.monotonic()) - self._last < self._apart:
            return False
        self._last = now
        self.level = Level(min(max(self.level, reached) + 1, Level.BREAK_SHIELD))
        return True


class OnlyPress(str):
    """The reason for a Stop that no other can follow."""

    #: The monotonic time at which work that has not responded is forced.
    force_at = math.inf


def advice(title: str, way: str, cost: str, *, is_shielded: bool) -> str:
    """For work that has outlasted a Stop. It may be saved with the notebook, and is true then too.

    ``way`` is how to force it, if there is one, and ``cost`` is what that would do.
    """
    fact = f"{title} did not stop at once."
    if is_shielded:
        way = way.replace("Stop again", "Stop a third time")
        breaks = f" While it runs, {way} to break the shield." if way else ""
        return f"{fact} It stops at the end of its shield() block.{breaks}"
    return f"{fact} While it runs, {way} to force it. {cost}".strip() if way else f"{fact} {cost}"


def advice_for_vs_code(words: str, *, will_be_forced: bool) -> str:
    coming = "VS Code sends only one Stop, so it will be forced unless it responds."
    decline = "If VS Code offers a restart, decline: that would lose your variables."
    return " ".join(filter(None, [words, coming * will_be_forced, decline]))


class CountdownLine:
    """The seconds to that force, as a line of output that the next text overwrites."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write, self._shown = write, ""

    def show(self, seconds: float) -> None:
        if seconds <= 0:
            self.end()
        elif (text := f"nbcancel: forcing it in {math.ceil(seconds)} s") != self._shown:
            self._shown = text
            self._write(f"{text}\r")

    def end(self) -> None:
        """Blank the line, if it is shown."""
        shown, self._shown = self._shown, ""
        if shown:
            self._write(" " * len(shown) + "\r")
