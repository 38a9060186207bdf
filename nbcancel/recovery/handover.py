"""What a stuck kernel passes on to the process that takes its place.

Invariant: the front ends are hung up on before the last look for requests, so none is sent into
the void: ZeroMQ keeps it for the next connection.
"""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from nbcancel._util import Recovery, call_and_log, debug, participants, suppress_and_log
from nbcancel.kernel.application import KernelApp, RawRequest
from nbcancel.kernel.buttons.clicks import ClickRouter

from . import reports
from .connections import Connections
from .restore import salvage
from .running_cell import RunningCell
from .snapshot.forking import Snapshot

# For ZeroMQ's own thread, which cannot be asked whether it has caught up.
_IN_FLIGHT_SECONDS = 0.005
# How long the stuck process may pause between two messages.
_PAUSE_SECONDS = 2.0


@dataclass
class HandoverState:
    """What the snapshot has received. Any of it may be missing."""

    reason: object = None
    requests: list[RawRequest] = field(default_factory=list)
    peers: collections.Counter[str] = field(default_factory=collections.Counter)
    stuck_at: list[str] = field(default_factory=list)
    salvaged: dict[str, bytes] = field(default_factory=dict)
    unsalvaged: list[str] = field(default_factory=list)
    is_complete: bool = False


def send(
    app: KernelApp, router: ClickRouter, cell: RunningCell, snapshot: Snapshot, reason: object
) -> None:
    """The kernel's end. The most needed goes first, as it may break off anywhere.

    There is no ``reason`` if the snapshot has suspended a thread here, and so is listening already.
    """
    pipe, baseline = snapshot.pipe, cell.baseline

    def old_digest(name: str) -> object:
        pipe.send(("digest", name))
        return pipe.recv()

    def send_value(name: str, packed: bytes) -> None:
        pipe.send(("value", name))
        pipe.send_bytes(packed)

    pipe.recv_bytes()  # its word that it is ready
    if reason is not None:
        pipe.send("wake up")
        pipe.send(("reason", reason if isinstance(reason, str) else str(reason)))
    pipe.send(("peers", Connections(app).count()))
    pipe.send(("requests", unserved_requests(app, router)))
    with suppress_and_log():
        pipe.send(("stuck_at", reports.whereabouts(cell.step)))
    call_and_log(cell.scope.kill_processes)
    if not snapshot.why_no_rollback:
        with suppress_and_log():
            source = app.shell.transform_cell(cell.raw_cell)
            names = baseline.candidates(source, app.shell.user_ns_hidden)
            pipe.send(("unsalvaged", baseline.save(names, old_digest, send_value)))
    participants.before_recovery(Recovery(restarts=False))
    pipe.send(("requests", hang_up(app, router)))
    pipe.send(("is_complete", True))


def receive(pipe: Connection, reason: object, baseline: salvage.CellBaseline) -> HandoverState:
    """The snapshot's end."""
    state = HandoverState(reason)
    with suppress_and_log():
        while not state.is_complete and pipe.poll(_PAUSE_SECONDS):
            match pipe.recv():
                case ("digest", name):
                    pipe.send(baseline.digest(name))
                case ("value", name):
                    state.salvaged[name] = pipe.recv_bytes()
                case ("requests", requests):
                    state.requests += requests
                case ("reason", given):
                    state.reason = reason or given
                case (name, value):
                    setattr(state, name, value)
    debug("got %d requests; is that all: %s", len(state.requests), state.is_complete)
    return state


def unserved_requests(app: KernelApp, router: ClickRouter) -> list[RawRequest]:
    router.catch_up()
    return [*app.waiting_requests(), *app.unread_requests()]


def hang_up(app: KernelApp, router: ClickRouter) -> list[RawRequest]:
    """Send the output that is buffered, leave the front ends, and return their last requests."""
    call_and_log(app.flush_output)
    time.sleep(_IN_FLIGHT_SECONDS)
    Connections(app).hang_up(listening=False)
    time.sleep(_IN_FLIGHT_SECONDS)
    router.catch_up()
    return list(app.unread_requests())
