"""The stuck process's last words to whichever takes its place.

Invariant: the front ends are hung up on before the last look for requests, so none is sent into
the void: ZeroMQ keeps it for the next connection.
"""

from __future__ import annotations

import time
from typing import Any

from nbcancel._util import Recovery, call_and_log, participants, suppress_and_log
from nbcancel.kernel.clicks import ClickRouter

from . import descriptors, history, leftovers, reports, rewiring, salvage
from .connections import Connections
from .guarded import Guarded
from .rewiring import Request
from .snapshot import Snapshot

# For ZeroMQ's own thread, which cannot be asked whether it has caught up.
_IN_FLIGHT_SECONDS = 0.005


def to_snapshot(
    app: Any, router: ClickRouter, cell: Guarded, snapshot: Snapshot, reason: object
) -> None:
    """The most needed goes first, as a frozen process may break off anywhere.

    There is no ``reason`` if the snapshot has frozen this process, and so is listening already.
    """
    line, baseline = snapshot.line, cell.baseline

    def old_digest(name: str) -> object:
        line.send(("digest", name))
        return line.recv()

    def send(name: str, packed: bytes) -> None:
        line.send(("value", name))
        line.send_bytes(packed)

    line.recv_bytes()  # its word that it is ready
    if reason is not None:
        line.send("wake up")
        line.send(("reason", reason if isinstance(reason, str) else str(reason)))
    line.send(("peers", Connections(app).count()))
    line.send(("requests", unserved_requests(app.kernel, router)))
    with suppress_and_log():
        line.send(("stuck_at", reports.whereabouts(cell.step)))
    call_and_log(cell.scope.kill_processes)
    if not snapshot.cannot_resume:
        with suppress_and_log():
            source = app.shell.transform_cell(cell.raw_cell)
            names = baseline.candidates(source, app.shell.user_ns_hidden)
            line.send(("unsalvaged", salvage.save(baseline, names, old_digest, send)))
    participants.before_recovery(Recovery(restarts=False))
    line.send(("requests", hang_up(app, router)))
    line.send(("is_complete", True))


def unserved_requests(kernel: Any, router: ClickRouter) -> list[Request]:
    router.catch_up()
    return [*rewiring.waiting_requests(kernel), *rewiring.unread_requests(kernel)]


def hang_up(app: Any, router: ClickRouter) -> list[Request]:
    """Write out what is buffered, leave the front ends, and return their last requests."""
    if descriptors.any_is_written(rewiring.own_descriptors(app), history.database_path(app.shell)):
        call_and_log(leftovers.flush_files)  # which walks over all objects
    call_and_log(rewiring.flush_output, app)
    time.sleep(_IN_FLIGHT_SECONDS)
    Connections(app).hang_up(listening=False)
    time.sleep(_IN_FLIGHT_SECONDS)
    router.catch_up()
    return list(rewiring.unread_requests(app.kernel))


def without_repeats(kernel: Any, requests: list[Request], known: list[Request]) -> list[Request]:
    seen = {rewiring.request_id(kernel, request) for request in known}
    by_id = {rewiring.request_id(kernel, request): request for request in requests}
    return [request for key, request in by_id.items() if key not in seen]
