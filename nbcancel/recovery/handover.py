"""What a stuck kernel passes on to its snapshot: where it was, and the values that it had made.

All of it is a bonus. The kernel may be unable to say anything, or crash as it tries.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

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
from .restore import salvage
from .running_cell import RunningCell
from .snapshot.forking import Snapshot

# How long the stuck process may pause between two messages.
_PAUSE_SECONDS = 2.0
# One that does not even want a CPU by then will never begin, as in a deadlock.
_BEGIN_SECONDS = 0.2


@dataclass
class HandoverState:
    """What the snapshot has received. Any of it may be missing."""

    stuck_at: list[str] = field(default_factory=list)
    salvaged: dict[str, bytes] = field(default_factory=dict)
    unsalvaged: list[str] = field(default_factory=list)
    is_complete: bool = False


def send(app: KernelApp, cell: RunningCell, snapshot: Snapshot) -> None:
    """The kernel's end. The most needed goes first, as it may break off anywhere."""
    pipe, baseline = snapshot.pipe, cell.baseline

    def old_digest(name: str) -> object:
        pipe.send(("digest", name))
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
            pipe.send(("unsalvaged", baseline.save(names, old_digest, send_value)))
    participants.before_recovery(Recovery(restarts=False))
    call_and_log(app.flush_output)
    pipe.send(("is_complete", True))


def receive(pipe: Connection, kernel: int, baseline: salvage.CellBaseline) -> HandoverState:
    """The snapshot's end."""
    state = HandoverState()
    with suppress_and_log():
        is_talking = _begins(pipe, kernel)
        while is_talking and not state.is_complete and pipe.poll(_PAUSE_SECONDS):
            match pipe.recv():
                case ("digest", name):
                    pipe.send(baseline.digest(name))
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
