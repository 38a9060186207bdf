"""The one interface of everything that must act around a fork or a recovery.

A *snapshot* is a sleeping fork of the kernel, made before a cell. A *recovery* gives the kernel's
process up for another: it *rolls back* to the snapshot, or *restarts* in a fresh interpreter.
Threads survive neither, so whatever owns a thread, a lock, a descriptor or a child has something to
do. It says so by subclassing ``Participant`` and adding itself to ``participants``.

    kernel          before_snapshot -+- the cell ends: after_snapshot
                                     `- it is stuck: losses, reducers, before_recovery
    snapshot        after_fork(is_snapshot=True) ........ losses, after_recovery
    fresh interpreter .................................... after_recovery
    a user's fork   after_fork(is_snapshot=False)
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from .log import call_and_log, suppress_and_log


class Stage(IntEnum):
    """When a participant's ``after_recovery`` is called."""

    #: A fresh interpreter has yet to start IPython. A rollback has no such stage.
    INTERPRETER = 0
    #: A rollback has yet to start any thread, so whatever another has locked is locked for good.
    LOCKS = 1
    #: The kernel has sockets again.
    PLUMBING = 2
    #: The user's databases, writers, pools and children are mended.
    OBJECTS = 3
    #: The user's other files are.
    FILES = 4
    #: Timers and signals go on. No earlier: an overdue timer may want to send something.
    TIMERS = 5
    #: The variables are back.
    NOTEBOOK = 6


@dataclass(frozen=True, eq=False)
class Loss:
    """Something that a recovery does not keep. It is told as "con (``what``). ``remedy``"."""

    what: str
    #: The one thing to do about it, as a sentence.
    remedy: str = ""
    #: The report names the variables that lead to this. If none does, the loss is left out.
    thing: Any = None
    #: Unless this is set, for a loss that matters even so.
    is_always_told: bool = False
    #: Those variables, once they have been looked for.
    names: tuple[str, ...] = ()


@dataclass(eq=False, repr=False)
class Recovery:
    """One rollback or restart, as its participants see it."""

    restarts: bool
    #: The id and the title of the abandoned cell's step, if a cell is being abandoned.
    step_id: int | None = None
    step_title: str = ""
    #: On a restart, what ``before_recovery`` leaves for ``after_recovery``. It is pickled.
    carried: dict[str, Any] = field(default_factory=dict)
    #: On a restart, the descriptors that ``before_recovery`` wants to stay open.
    descriptors: set[int] = field(default_factory=set)
    #: The same for handles on Windows, where a process is known by one.
    handles: set[int] = field(default_factory=set)
    #: Whether a snapshot does the work. It has no threads, and is nobody's parent.
    from_snapshot: bool = False
    #: From a snapshot: by number, each ``Descriptor`` of the user's, and when the cell began.
    files: dict[int, Any] = field(default_factory=dict)
    cell_began: float = 0.0
    #: Those that do not go on. As a rule the abandoned cell has used them.
    cut: dict[int, Any] = field(default_factory=dict)
    #: Those of them that a participant's ``losses`` has named, or knows that it will mend.
    explained: set[int] = field(default_factory=set)
    #: From a snapshot: the pipes and sockets that have been used since the fork.
    had_traffic: set[int] = field(default_factory=set)
    #: From a snapshot: the ids of all that the abandoned cell's variables lead to.
    used_by_cell: set[int] = field(default_factory=set)
    #: From a snapshot: the ids of what the lost threads had in their hands.
    used_by_threads: set[int] = field(default_factory=set)
    #: Whether the old kernel may yet go on, so that nothing outside this process may be changed.
    kernel_lives: bool = False
    #: Whether the user has asked for it, so that nothing is stuck and there is time.
    is_reset: bool = False
    #: Whether it is only looked at, for the warning after a first Stop.
    is_forecast: bool = False
    #: What ``after_recovery`` has failed to mend, against expectation.
    failures: list[Loss] = field(default_factory=list)
    #: All objects, once somebody has searched: by a class's id, a list for each of its subclasses.
    objects: dict[int, list[list[Any]]] = field(default_factory=dict)
    #: On a rollback, where to put the old process's sockets, which must never be collected.
    retired: list[object] = field(default_factory=list)
    #: What to tell the user, if there is no cell to show it under.
    report: str = ""
    #: The stage that ``after_recovery`` is being called for.
    stage: Stage = Stage.INTERPRETER

    @property
    def is_beside_cell(self) -> bool:
        """Whether the cell runs on in this very process, and may be using anything."""
        return self.is_forecast and not self.from_snapshot

    def __reduce__(self) -> Any:
        """What is known of the old process's objects stays behind."""
        names = ("carried", "descriptors", "from_snapshot", "report")
        return Recovery, (self.restarts,), {name: getattr(self, name) for name in names}


class Participant:
    """Something that acts around a fork or a recovery. Override only the methods that it needs."""

    stage = Stage.NOTEBOOK
    #: For one whose ``after_recovery`` must be called twice.
    second_stage: Stage | None = None

    def before_snapshot(self) -> set[int] | None:
        """Return the descriptors that the snapshot must keep, or None to be asked again soon."""
        return set()

    def after_snapshot(self) -> None:
        """The snapshot has been dropped, so nothing more need be noted for it."""

    def after_fork(self, is_snapshot: bool) -> None:
        """This is the child, and has no other thread. Any lock may be held for good."""

    def losses(self, recovery: Recovery) -> list[Loss]:
        """What ``recovery`` will cost, for the warning and the report alike. It mends nothing."""
        return []

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        """By base class, what stands in for ``__reduce__`` in the archive of a restart.

        Each may be called often, and for a restart that is called off, so it must change nothing
        outside ``recovery``. To lose the value it raises ``PicklingError``, with what to do.
        """
        return {}

    def unnamed_values(self, recovery: Recovery) -> dict[str, object]:
        """What a restart must take along even if no variable holds it, by what to call it."""
        return {}

    def before_archive(self, recovery: Recovery) -> None:
        """The variables are about to be written out, for a restart that may yet be called off."""

    def before_recovery(self, recovery: Recovery) -> None:
        """This process is being given up. Be quick: a stuck one may never get this far."""

    def after_recovery(self, recovery: Recovery) -> None:
        """This process is now the kernel."""


class Participants:
    """The participants of this process, oldest first. It keeps none of them alive."""

    def __init__(self) -> None:
        self._all: weakref.WeakKeyDictionary[Participant, None] = weakref.WeakKeyDictionary()
        self._snapshot_taker: int | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def add(self, participant: Participant) -> None:
        self._all[participant] = None

    def remove(self, participant: Participant) -> None:
        self._all.pop(participant, None)

    @property
    def is_forking_snapshot(self) -> bool:
        """Whether this thread is inside ``fork_snapshot``, for hooks that wrap ``os.fork``."""
        return self._snapshot_taker == threading.get_ident()

    def before_snapshot(self) -> set[int] | None:
        kept = [participant.before_snapshot() for participant in self._now()]
        return None if None in kept else set().union(*filter(None, kept))

    def fork_snapshot(self, fork: Callable[[], int | None] | None = None) -> int | None:
        """``os.fork`` or ``fork``, with participants told that the child may become the kernel."""
        self._snapshot_taker = threading.get_ident()
        try:
            return (fork or os.fork)()
        finally:
            self._snapshot_taker = None

    def after_snapshot(self) -> None:
        for participant in self._now():
            participant.after_snapshot()

    def losses(self, recovery: Recovery) -> list[Loss]:
        losses = list[Loss]()
        for participant in sorted(self._now(), key=lambda participant: participant.stage):
            with suppress_and_log():
                losses += participant.losses(recovery)
        return losses

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        tables = (participant.reducers(recovery) for participant in self._now())
        return {kind: reducer for table in tables for kind, reducer in table.items()}

    def unnamed_values(self, recovery: Recovery) -> dict[str, object]:
        tables = (participant.unnamed_values(recovery) for participant in self._now())
        return {name: value for table in tables for name, value in table.items()}

    def before_archive(self, recovery: Recovery) -> None:
        for participant in self._now():
            participant.before_archive(recovery)

    def before_recovery(self, recovery: Recovery) -> None:
        for participant in self._now():
            call_and_log(participant.before_recovery, recovery)

    def after_recovery(self, recovery: Recovery, stage: Stage) -> None:
        recovery.stage = stage
        for participant in self._now():
            if stage in (participant.stage, participant.second_stage):
                call_and_log(participant.after_recovery, recovery)

    def _after_fork(self) -> None:
        for participant in self._now():
            call_and_log(participant.after_fork, self.is_forking_snapshot)

    def _now(self) -> list[Participant]:
        return [each for reference in self._all.keyrefs() if (each := reference()) is not None]


participants = Participants()
