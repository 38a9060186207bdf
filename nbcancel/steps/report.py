"""The one shape of every report on a force, a crash or a reset.

It says what became of the variables, then what is lost by name and what to do about that, and only
then the rest. Jupyter paints stderr as an error, so the losses alone go there.
"""

from __future__ import annotations

from collections.abc import Iterable, Sized
from dataclasses import dataclass, field

from nbcancel._util import list_names

from .outlet import Outlet, Stream

AS_BEFORE = "as they were before it"
#: For causes of many kinds, some of which come with a remedy of their own.
MAKE_AGAIN = "Make again what you still need."


def _fate(state: str, but: Iterable[str]) -> str:
    """A sentence without its full stop. It names what the lines after it will take back."""
    names = list_names(dict.fromkeys(but))
    return f"Your variables are {state}" + f", except {names}" * bool(names)


def not_kept(what: str, remedy: str = "") -> str:
    return f"Not kept: {what}. {remedy}".strip()


def run_again(names: Sized) -> str:
    """The remedy for values that went with their worker."""
    return f"Run the {'cells that made them' if len(names) > 1 else 'cell that made it'} again."


def lost_with(place: str, names: list[str], state: str) -> str:
    """What the end of a worker or a cluster has done to the variables, and what to do."""
    fate = _fate(state, names)
    if not names:
        return f"{fate}."
    return f"{fate}, which {'were' if names[1:] else 'was'} only {place}. {run_again(names)}"


@dataclass
class Report:
    """``str()`` gives it as one text."""

    #: What has happened, as a short sentence.
    event: str
    state: str = "kept"
    #: The variables that are not in that state.
    but: list[str] = field(default_factory=list)
    #: A sentence to end the first line with.
    remark: str = ""
    losses: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(text for _, text in self.parts())

    def parts(self) -> list[tuple[Stream, str]]:
        first = f"{self.event} {_fate(self.state, self.but)}. {self.remark}"
        parts: list[tuple[Stream, list[str]]] = [
            ("stdout", [first.strip()]),
            ("stderr", self.losses),
            ("stdout", self.details),
            ("stderr", self.warnings),
        ]
        return [(stream, "\n".join(lines)) for stream, lines in parts if lines]

    def show(self, outlet: Outlet, prefix: str = "") -> None:
        for stream, text in self.parts():
            outlet.say(f"{prefix}{text}\n", stream)
            prefix = ""
