"""The one interface of everything that must act around a fork or a recovery.

A *snapshot* is a sleeping fork of the kernel, made before a cell. A *recovery* gives the kernel's
process up for another: it *rolls back* to the snapshot, or *restarts* in a fresh interpreter.
Threads survive neither, so whatever owns a thread, a lock, a descriptor or a child has something to
do. It says so by subclassing ``Participant`` and adding itself to ``participants``.

    kernel          before_snapshot -+- the cell ends: after_snapshot
                                     `- it is stuck: losses, before_archive, before_recovery
    snapshot        after_fork(is_snapshot=True) ........ after_recovery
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

from .log import call_and_log


class Stage(IntEnum):
    """When a participant's ``after_recovery`` is called."""

    #: A fresh interpreter has yet to start IPython. A rollback has no such stage.
    INTERPRETER = 0
    #: The kernel has sockets again.
    PLUMBING = 1
    #: The user's files, pools and databases are mended.
    OBJECTS = 2
    #: Timers and signals go on. No earlier: an overdue timer may want to send something.
    TIMERS = 3
    #: The variables are back.
    NOTEBOOK = 4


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
    #: Whether a snapshot does the work. It has no threads, and none of the user's descriptors.
    from_snapshot: bool = False
    #: On a rollback, the objects that may need mending, once somebody has searched for them.
    objects: list[Any] | None = None
    #: On a rollback, the objects that ``after_recovery`` has found to be of no more use, by id.
    dead: dict[int, object] = field(default_factory=dict)
    #: On a rollback, where to put the old process's sockets, which must never be collected.
    retired: list[object] = field(default_factory=list)
    #: What to tell the user, if there is no cell to show it under.
    report: str = ""
    #: The stage that ``after_recovery`` is being called for.
    stage: Stage = Stage.INTERPRETER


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

    def losses(self, recovery: Recovery) -> list[str]:
        """Name, for the user, what ``recovery`` costs. This changes nothing."""
        return []

    def before_archive(self) -> None:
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

    def losses(self, recovery: Recovery) -> list[str]:
        by_stage = sorted(self._now(), key=lambda participant: participant.stage)
        return [loss for participant in by_stage for loss in participant.losses(recovery)]

    def before_archive(self) -> None:
        for participant in self._now():
            participant.before_archive()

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
