"""A snapshot becomes the kernel. It returns into the stack that forked it, before the cell."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

from nbcancel._util import Recovery, Stage, participants
from nbcancel.cancel import Level

from . import descriptors, handover, history, reports, rewiring
from .connections import Connections
from .descriptors import Descriptor
from .guarded import Guarded
from .leftovers import Leftovers
from .salvage import Salvaged
from .sleeper import Bequest

# What the last rewiring opened. Nobody else will close it, and the next one replaces it.
_plumbing: dict[int, str] = {}
# Threads that start anew by themselves, or whose pool or queue is reported in their place.
_NOT_MISSED = ("nbcancel-", "tqdm_monitor", "QueueFeederThread", "ExecutorManagerThread")


def become_the_kernel(
    app: Any, cut: list[Descriptor], bequest: Bequest, restart_extension: Callable[[], None]
) -> Leftovers:
    """The stuck process must have ended."""
    connections, kernel = Connections(app), app.kernel
    known = [
        rewiring.as_sent(kernel, *rewiring.being_served(kernel)),
        *rewiring.waiting_requests(kernel),
    ]
    inherited: set[int] = set()
    for listening in (True, False):
        inherited.update(connections.numbers(listening=listening))
        connections.hang_up(listening=listening)
    per_thread = rewiring.per_thread_descriptors(app)
    plumbing = [d for d in cut if _plumbing.get(d.number) == d.target or d.number in per_thread]
    before = descriptors.open_now()
    rewiring.rewire(app)
    for request in handover.without_repeats(kernel, bequest.requests, known):
        rewiring.enqueue(kernel, request)
    restart_extension()
    opened = {n: target for n, target in descriptors.open_now().items() if n not in before}
    _plumbing.clear()
    _plumbing.update(opened)
    for number in (*inherited, *(descriptor.number for descriptor in plumbing)):
        os.close(number)
    history.resume(app.shell, app.shell.execution_count)
    leftovers = Leftovers([descriptor for descriptor in cut if descriptor not in plumbing])
    leftovers.mend()
    leftovers.other_losses += rewiring.repair_standard_streams(app)
    participants.after_recovery(Recovery(restarts=False), Stage.TIMERS)
    return leftovers


def conclude(
    cell: Guarded, bequest: Bequest, leftovers: Leftovers, threads: list[threading.Thread]
) -> None:
    """Settle the other steps, cancel the cell before its first statement, and tell the user."""
    step = cell.step
    recovery = Recovery(False, step.id, step.title)
    lost_steps = participants.losses(recovery)
    participants.after_recovery(recovery, Stage.NOTEBOOK)
    threads = [thread for thread in threads if not thread.name.startswith(_NOT_MISSED)]
    gone = _what_is_gone(cell.baseline.namespace, leftovers, threads)
    gone += lost_steps
    step.salvaged = Salvaged(bequest.salvaged, cell.baseline)
    where = f"{reports.listed(step.salvaged)}. {step.how_to_take('salvaged')}"
    step.skip_advice()
    step.request_stop(Level.BREAK_SHIELD, bequest.reason or "Stop was pressed")
    saved = where if step.salvaged else ""
    step.note(reports.after_resuming(step.title, bequest.stuck_at, gone, saved, bequest.unsalvaged))


def _what_is_gone(
    namespace: dict[str, Any], leftovers: Leftovers, threads: list[threading.Thread]
) -> list[str]:
    dead = {**leftovers.dead, **{id(thread): thread for thread in threads}}
    names = [name for name, value in namespace.items() if id(value) in dead and name[0] != "_"]
    paths = sorted(leftovers.closed_paths)
    for index, path in enumerate(paths):
        with contextlib.suppress(OSError, ValueError):
            paths[index] = min(path, os.path.relpath(path), key=len)
    kinds = {
        "the variables": names,
        "the open files": paths,
        "the threads": [thread.name for thread in threads],
    }
    gone = [f"{kind} {reports.listed(items)}" for kind, items in kinds.items() if items]
    if leftovers.connections:
        gone.append(f"open network connections ({leftovers.connections})")
    return gone + leftovers.other_losses
