"""What a stuck kernel passes on to its snapshot: where it was, and the values that it had made.

All of it is a bonus. The kernel may be unable to say anything, or crash as it tries.
"""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from nbcancel._util import (
    Recovery,
    StuckWatch,
    call_and_log,
    debug,
    participants,
    procfs,
    suppress_and_log,
)
from nbcancel.kernel.application import KernelApp

from . import reports
from .restore import salvage, streams, writers
from .restore.user_files import UserFiles
from .running_cell import RunningCell
from .snapshot import descriptors, file_locks
from .snapshot.forking import Snapshot
from .snapshot.snapshot_process import SnapshotProcess

# How long the stuck process may pause between two messages.
_PAUSE_SECONDS = 2.0
# One that does not even want a CPU by then will never begin, as in a deadlock.
_BEGIN_SECONDS = 0.2


@dataclass
class HandoverState:
    """What the snapshot has received. Any of it may be missing."""

    stuck_at: str = ""
    salvaged: dict[str, bytes] = field(default_factory=dict)
    unsalvaged: list[str] = field(default_factory=list)
    #: By number, a copy of each descriptor through which the kernel has locked a file.
    locked: dict[int, int] = field(default_factory=dict)
    is_complete: bool = False


def send(app: KernelApp, cell: RunningCell, snapshot: Snapshot, files: list[int]) -> None:
    """The kernel's end. The most needed goes first, as it may break off anywhere.

    ``files`` are the user's descriptors of files.
    """
    pipe, baseline = snapshot.pipe, cell.baseline

    def ask(*question: object) -> Any:
        pipe.send(question)
        return pipe.recv()

    def send_value(name: str, packed: bytes) -> None:
        pipe.send(("value", name))
        pipe.send_bytes(packed)

    pipe.recv_bytes()  # its word that it is ready
    with suppress_and_log():
        pipe.send(("stuck_at", reports.whereabouts(cell.step)))
    call_and_log(cell.scope.kill_processes)
    if not snapshot.why_no_rollback:
        with suppress_and_log():
            source = app.shell.transform_cell(cell.raw_cell)
            names = baseline.candidates(source, app.shell.user_ns_hidden)
            pipe.send(("unsalvaged", baseline.save(names, partial(ask, "digest"), send_value)))
    recovery = Recovery(restarts=False)
    participants.before_recovery(recovery)
    with suppress_and_log():
        _pass_locks(pipe, files)
        if written := set(filter(descriptors.is_written, files)):
            ask("judge", False)
            streams.flush(recovery, written)
            writers.close(recovery, *ask("judge", True))
    call_and_log(app.flush_output)
    pipe.send(("is_complete", True))


def _pass_locks(pipe: Connection, files: list[int]) -> None:
    """Then they are not free for a moment, in which a process that waits for one would get it."""
    for number in files:
        if any(lock.kind != "POSIX" for lock in file_locks.held_by(os.getpid(), number)):
            pipe.send(("locked", number))
            reduction.send_handle(pipe, number, 0)


def receive(
    process: SnapshotProcess, baseline: salvage.CellBaseline, files: UserFiles, recovery: Recovery
) -> HandoverState:
    """The snapshot's end."""
    state, pipe, kernel = HandoverState(), process.pipe, process.kernel
    with suppress_and_log():
        is_talking = _begins(pipe, kernel)
        while is_talking and not state.is_complete and pipe.poll(_PAUSE_SECONDS):
            match pipe.recv():
                case ("digest", name):
                    pipe.send(baseline.digest(name))
                case ("judge", after_flush):
                    paths = files.judge(recovery, after_flush=after_flush)
                    pipe.send((paths, recovery.used_by_cell))
                case ("locked", number):
                    state.locked[number] = reduction.recv_handle(pipe)
                case ("value", name):
                    state.salvaged[name] = pipe.recv_bytes()
                case (name, value):
                    setattr(state, name, value)
    debug("the old kernel has handed over; is that all: %s", state.is_complete)
    return state


def _begins(pipe: Connection, kernel: int) -> bool:
    """A thread of the kernel that has got no core yet must be waited for, but none that spins."""
    watches = [StuckWatch(kernel, each, cpu=_BEGIN_SECONDS) for each in procfs.thread_ids(kernel)]
    began = time.monotonic()
    while not pipe.poll(0.01):
        waited = time.monotonic() - began
        is_asleep = not any(procfs.is_running(kernel, watch.thread_id) for watch in watches)
        if waited > (_BEGIN_SECONDS if is_asleep else _PAUSE_SECONDS):
            return False
        if any(watch.is_stuck for watch in watches):
            return False
    return True
