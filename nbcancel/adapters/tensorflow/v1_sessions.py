"""Cancels one ``Session.run`` of TensorFlow 1, and leaves the session open.

Invariant: a tripwire is idle only when no run waits on it and no thread will trip it.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from nbcancel._util import Patches, spawn
from nbcancel.adapters.native_calls.blocked_calls import Stall, note
from nbcancel.cancel import context, summarize, transparent

from . import private_api
from .abort_queues import Signature, Tripwire
from .eager import RESETS, SPOILED, cancelled_here

v1 = tf.compat.v1

_ITERATORS = {"Iterator", "IteratorV2", "MultiDeviceIterator", "OneShotIterator"}
_HARMLESS = {"IteratorToStringHandle", "SerializeIterator"}
# TensorFlow plans and keeps a run anew for each tripwire, so equal runs at once get only so many.
_MOST_TWINS = 8
_TRIP_AGAIN_SECONDS = 0.01

_lock = threading.Lock()


class _SessionState:
    def __init__(self, has_one_thread: bool) -> None:
        self.has_one_thread = has_one_thread
        self.is_usable = True
        self.idle: list[Tripwire] = []
        self.twins: Counter[Signature] = Counter()
        self.spoiled_iterators: set[str] = set()
        self.iterator_uses: dict[Signature, list[tuple[str, str]]] = {}


@dataclass(slots=True)
class _Run:
    wire: Tripwire
    targets: list[Any]
    has_ended: bool = False
    is_cancelled: bool = False


class SessionHooks:
    def __init__(self, patches: Patches) -> None:
        self._tf = names = private_api.Sessions()
        self._states: weakref.WeakKeyDictionary[Any, _SessionState] = weakref.WeakKeyDictionary()
        self._shared_pool_has_one_thread: bool | None = None
        plain_run = names.plain_run

        @transparent
        def run(
            session: Any, options: Any, feeds: Any, fetches: Any, targets: Any, metadata: Any
        ) -> Any:
            scope = context.current().scope
            ops, state = self._prepare(session, fetches, targets)
            # A trace or a partition graph would show the tripwire.
            traced = metadata is not None and options is not None and self._is_traced(options)
            wired = self._wire(session, state, ops) if scope and not traced else None
            if scope is None or wired is None:
                return plain_run(session, options, feeds, fetches, targets, metadata)
            since, succeeded = scope.last_raised, False
            try:
                if options is None and state.has_one_thread:
                    # A loop would keep the pool's only thread, and the wait would never start.
                    options = names.on_this_thread
                every_target = [*targets, *wired.targets]
                results = plain_run(session, options, feeds, fetches, every_target, metadata)
                succeeded = True
                if not wired.is_cancelled:
                    return results
            except Exception:
                if not wired.is_cancelled and scope.last_raised == since:
                    raise
            finally:
                wired.has_ended = True
                self._put_away(session, state, wired, succeeded)
            self._spoil_iterators(session, state, ops)
            raise cancelled_here(since)

        self.call_code = run.__code__
        patches.replace(names.session_class, names.RUN, run)

    def cancel(self, stall: Stall) -> bool:
        """Cancel the run that the thread is in. False if it is in none."""
        calls = stall.inside(self.call_code)
        for call in calls:
            wired = call.get("wired")
            if wired and not wired.is_cancelled and stall.take_turn():
                with _lock:
                    wired.is_cancelled = not wired.has_ended
                if wired.is_cancelled:
                    self._spoil_iterators(call["session"], call["state"], call["ops"])
                    spawn("tensorflow", _trip_until_ended, call["session"], call["state"], wired)
        return bool(calls)

    def _prepare(self, session: Any, fetches: Any, targets: Any) -> tuple[Signature, _SessionState]:
        name = self._tf.operation_name
        ops = tuple(sorted({*(name(fetch.oper) for fetch in fetches), *map(name, targets)}))
        if (state := self._states.get(session)) is None:
            state = self._states.setdefault(session, _SessionState(self._has_one_thread(session)))
        if state.spoiled_iterators:
            uses = _iterator_uses(session, state, ops)
            state.spoiled_iterators -= {iterator for kind, iterator in uses if kind in RESETS}
            if any(iterator in state.spoiled_iterators for _, iterator in uses):
                raise tf.errors.CancelledError(None, None, SPOILED)
        return ops, state

    def _has_one_thread(self, session: Any) -> bool:
        config = self._tf.config_of(session) or v1.ConfigProto()
        asked = config.inter_op_parallelism_threads or os.environ.get("TF_NUM_INTEROP_THREADS")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        is_one = str(asked or cores) == "1"
        if config.use_per_session_threads or config.session_inter_op_thread_pool:
            return is_one
        if self._shared_pool_has_one_thread is None:  # the first session sets its size
            self._shared_pool_has_one_thread = is_one
        return self._shared_pool_has_one_thread

    def _is_traced(self, buffer: Any) -> bool:
        options = v1.RunOptions.FromString(self._tf.read(buffer))
        return bool(options.trace_level or options.output_partition_graphs)

    def _wire(self, session: Any, state: _SessionState, ops: Signature) -> _Run | None:
        with _lock:
            for wire in state.idle:
                if wire.serves(ops):
                    state.idle.remove(wire)
                    return _Run(wire, wire.targets(session, ops))
            is_remote_or_closed = session.sess_str or self._tf.is_closed(session)
            if is_remote_or_closed or not state.is_usable or state.twins[ops] >= _MOST_TWINS:
                return None
            state.twins[ops] += 1
            spare = state.idle.pop() if state.idle else None
        try:
            wire = spare or Tripwire(self._tf, session)
            return _Run(wire, wire.targets(session, ops))
        except Exception as error:
            state.is_usable = False
            note(f"Runs of this TensorFlow session cannot be stopped ({summarize(error)}).")
            return None

    def _put_away(self, session: Any, state: _SessionState, wired: _Run, succeeded: bool) -> None:
        with _lock:
            if wired.is_cancelled:
                return  # the thread that trips it does this
        # A failed run may have left its item behind, which would let the next wait off early.
        if succeeded or _trip(session, wired.wire):
            state.idle.append(wired.wire)

    def _spoil_iterators(self, session: Any, state: _SessionState, ops: Signature) -> None:
        state.spoiled_iterators |= {iterator for _, iterator in _iterator_uses(session, state, ops)}


def _iterator_uses(session: Any, state: _SessionState, ops: Signature) -> list[tuple[str, str]]:
    """The type of each op that moves an iterator when ``ops`` are run, and the iterator's name."""
    if ops not in state.iterator_uses:
        state.iterator_uses[ops] = [
            (op.type, source.op.name)
            for op in _upstream(session.graph.get_operation_by_name(name) for name in ops)
            for source in op.inputs
            if source.op.type in _ITERATORS and op.type not in _HARMLESS
        ]
    return state.iterator_uses[ops]


def _upstream(ops: Iterable[Any]) -> Iterator[Any]:
    todo, seen = list(ops), set()
    while todo:
        op = todo.pop()
        if op.name not in seen:
            seen.add(op.name)
            yield op
            todo += [*(source.op for source in op.inputs), *op.control_inputs]


def _trip_until_ended(session: Any, state: _SessionState, wired: _Run) -> None:
    """Once is not enough if the run is still being planned, and has yet to start its wait."""
    while True:
        had_ended = wired.has_ended
        if not _trip(session, wired.wire):
            return
        if had_ended:
            state.idle.append(wired.wire)
            return
        time.sleep(_TRIP_AGAIN_SECONDS)


def _trip(session: Any, wire: Tripwire) -> bool:
    try:
        wire.trip(session)
    except (tf.errors.OpError, RuntimeError):  # the session was closed meanwhile
        return False
    return True
