"""The stuck process's last words to whichever takes its place.

Invariant: the front ends are hung up on before the last look for requests, so none is sent into
the void: ZeroMQ keeps it for the next connection.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ...core import family
from ...core.helpers import call_and_log
from ...core.scope import Scope
from ..clicks import ClickRouter
from . import descriptors, history, leftovers, rewiring, salvage
from .connections import Connections
from .rewiring import Request

# For ZeroMQ's own thread, which cannot be asked whether it has caught up.
_IN_FLIGHT_SECONDS = 0.005


def to_snapshot(
    app: Any,
    router: ClickRouter,
    line: Connection,
    scope: Scope,
    baseline: salvage.Baseline,
    source: str,
    devices: Callable[[], object],
) -> None:
    """The most needed goes first, as a frozen process may break off anywhere."""

    def old_digest(name: str) -> object:
        line.send(("digest", name))
        return line.recv()

    def send(name: str, packed: bytes) -> None:
        line.send(("value", name))
        line.send_bytes(packed)

    connections = Connections(app)
    line.send(("peers", connections.count()))
    line.send(("requests", unserved_requests(app.kernel, router)))
    call_and_log(family.kill_now, scope)
    with contextlib.suppress(Exception):
        names = baseline.candidates(source, app.shell.user_ns_hidden)
        line.send(("unsalvaged", salvage.save(baseline, names, old_digest, send)))
    line.send(("devices", devices()))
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
