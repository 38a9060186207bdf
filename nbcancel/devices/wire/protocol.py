"""What a worker and its caller say to each other.

A worker has five descriptors, listed in ``Ends``. On ``jobs`` the caller sends an ``Order``, tagged
with its number, and the worker answers with any number of ``ASK`` and ``NOTE`` messages and then
one ``DONE``. ``control`` carries what must get through while both of those threads are busy, as
tuples that start with a method's name. Output goes through plain pipes, so that it needs no Python
to run in the worker. ``lifeline`` leads to the worker's keeper.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

ASK, NOTE, DONE = 1, 2, 3

Call = tuple[Callable[..., Any], tuple[Any, ...]]

#: The signal that has a worker's main thread run a little Python.
PROBE: Any
if sys.platform == "win32":
    PROBE = signal.SIGBREAK
else:
    PROBE = signal.SIGRTMIN + 9 if hasattr(signal, "SIGRTMIN") else signal.SIGVTALRM


class Ends(NamedTuple):
    """The far ends of a worker's connections, as descriptors."""

    lifeline: int
    jobs: int
    control: int
    stdout: int
    stderr: int


class Order(NamedTuple):
    #: A ``Call`` if ``raw``, else what ``variables.pack_call`` made.
    call: Any
    raw: bool
    #: The arguments are items, and the function is called on each: their ``Job.position``.
    each: tuple[int, int] | None
    is_cleanup: bool
    #: Calls to make first.
    posted: list[Call]
    #: How many threads numerical libraries may use; None for no limit of ours.
    threads: int | None
    #: The step's id, name, device, grace and shield limit.
    step: tuple[int, str, str, float, float]


class Outcome(NamedTuple):
    failed: bool
    #: The result, packed unless the job is raw, or else the packed error.
    value: Any
    got_away: bool
    progress: tuple[float, float | None] | None
    #: Why the work was cancelled, as it may have cancelled itself.
    reason: str | None
    runtimes: tuple[str, ...]
