"""What a worker and its caller say to each other.

A worker has five descriptors, its ``Endpoints``. On ``jobs`` the caller sends a ``JobRequest``,
tagged with its number, and the worker answers with any number of ``ASK`` and ``NOTE`` messages and
then a ``JobReply``, tagged ``DONE``. ``control`` carries what must get through while both of those
threads are busy, as tuples that start with a method's name. Output goes through plain pipes, so
that it needs no Python to run in the worker. ``supervisor`` leads to the worker's parent.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nbcancel.cancel import CancellationManager, GracePeriods
from nbcancel.steps import Activity, Step, Stream

ASK, NOTE, DONE = 1, 2, 3

Call = tuple[Callable[..., Any], tuple[Any, ...]]
#: A step's id, name, device, grace and shield limit.
StepInfo = tuple[int, str, str, float, float]

#: The signal that has a worker's main thread run a little Python.
PROBE: Any
if sys.platform == "win32":
    PROBE = signal.SIGBREAK
else:
    PROBE = signal.SIGRTMIN + 9 if hasattr(signal, "SIGRTMIN") else signal.SIGVTALRM


class Endpoints(NamedTuple):
    """The far ends of a worker's connections, as descriptors."""

    supervisor: int
    jobs: int
    control: int
    stdout: int
    stderr: int


class JobRequest(NamedTuple):
    """A job on its way to a worker."""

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
    step: StepInfo


class JobReply(NamedTuple):
    """How a job ended in its worker."""

    failed: bool
    #: The result, packed unless the job is raw, or else the packed error.
    value: Any
    got_away: bool
    progress: tuple[float, float | None] | None
    #: Why the work was cancelled, as it may have cancelled itself.
    reason: str | None
    runtimes: tuple[str, ...]


def do_nothing() -> None:
    pass


def describe_step(step: Step) -> StepInfo:
    periods = step.grace_periods
    return step.id, step.name, step.device, periods.grace, periods.shield_limit


class StepProxy(Step):
    """Takes a step's place in a worker, in a Dask worker, or for one chunk of a map.

    It is cancelled through a manager of its own. ``report`` gets the control messages by which the
    real step learns of its shields, progress and activity.
    """

    def __init__(
        self, manager: CancellationManager, report: Callable[[Any], None] = lambda message: None
    ) -> None:
        super().__init__(0, "", "", manager, GracePeriods())
        #: The number of the job, among those of its worker.
        self.number = 0
        #: While this is set, it gets the notes.
        self.send_note: Callable[[str], None] | None = None
        self._report = report
        self._reporting = threading.RLock()
        self._shield_keys: set[object] = set()
        self._reported_progress: object = None

    def represent(self, real: StepInfo, number: int = 0) -> None:
        self.number, periods = number, self.grace_periods
        self.id, self.name, self.device, periods.grace, periods.shield_limit = real

    def note(self, text: str, stream: Stream = "stderr") -> None:
        if send := self.send_note:
            send(text)
        else:
            super().note(text, stream)

    def announce(self, activity: Activity) -> None:
        self._report(("announce", self.number, activity))

    def set_shielded(self, key: object, shielded: bool) -> None:
        with self._reporting:
            super().set_shielded(key, shielded)
            before = bool(keys := self._shield_keys)
            (keys.add if shielded else keys.discard)(key)
            if before != bool(keys):
                self._report(("shield", self.number, not before))

    def report_progress(self) -> None:
        if (progress := self.progress) != self._reported_progress:
            self._reported_progress = progress
            self._report(("progress", self.number, progress))
