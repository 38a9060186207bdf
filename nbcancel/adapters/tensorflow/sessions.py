"""Cancels one ``Session.run`` of TensorFlow 1, and leaves the session open.

TensorFlow can cancel a run only by closing its session, or when one of its ops fails. So each run
also waits on a private queue, a *tripwire*. The end of the real work puts an item there; a cancel
closes the queue, which fails the wait and with it the run.

Invariant: the tripwire's ops exist only in the native session. They are never part of the user's
``tf.Graph``, so nothing that lists, saves or exports it can see them, and op seeds do not shift.
"""

from __future__ import annotations

import contextlib
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from ...core import ambient
from ...core.errors import summarize
from ...core.frames import transparent
from ...core.helpers import spawn
from ..patches import Patches
from ..stalls import Stall, note
from . import private
from .eager import SPOILED, cancelled_here

v1 = tf.compat.v1

_ITERATORS = {"Iterator", "IteratorV2", "MultiDeviceIterator", "OneShotIterator"}
_RESETS = {"DeserializeIterator", "MakeIterator", "MultiDeviceIteratorInit"}
_HARMLESS = {"IteratorToStringHandle", "SerializeIterator"}
_INT32 = tf.int32.as_datatype_enum


class _Tripwire:
    """For one set of fetches, and one run at a time."""

    def __init__(self, names: private.Sessions, session: Any, ops: Iterable[str]) -> None:
        self.tripped = False
        self._prefix = f"nbcancel/{uuid.uuid4().hex}/"
        names.extend(session, self._define(session.graph, ops).SerializeToString())
        # A run takes handles of ops, but uses only their names.
        self._stand_ins = tf.Graph()
        self.wait, self.release, self.close, self.clear = (
            names.handle_of(self._stand_ins.create_op("NoOp", [], [], name=self._prefix + name))
            for name in ("wait", "release", "close", "clear")
        )

    def _define(self, graph: Any, ops: Iterable[str]) -> Any:
        graph_def = v1.GraphDef(versions=graph.graph_def_versions)
        ints = v1.AttrValue(list=v1.AttrValue.ListValue(type=[_INT32]))
        scalars = v1.AttrValue(list=v1.AttrValue.ListValue(shape=[tf.TensorShape([]).as_proto()]))
        zero = v1.AttrValue(tensor=tf.make_tensor_proto(0))

        def add(name: str, op: str, *inputs: str, after: Iterable[str] = (), **attrs: Any) -> None:
            sources = [*(self._prefix + x for x in inputs), *(f"^{x}" for x in after)]
            graph_def.node.add(
                name=self._prefix + name, op=op, input=sources, attr=attrs, device="/device:CPU:0"
            )

        add("queue", "FIFOQueueV2", component_types=ints, shapes=scalars)
        add("item", "Const", dtype=v1.AttrValue(type=_INT32), value=zero)
        add("wait", "QueueDequeueV2", "queue", component_types=ints)
        add("done", "ControlTrigger", after=ops)  # which, unlike NoOp, runs after a dead branch too
        done = [self._prefix + "done"]
        add("release", "QueueEnqueueV2", "queue", "item", after=done, Tcomponents=ints)
        add("close", "QueueCloseV2", "queue")
        add("size", "QueueSizeV2", "queue")
        add("clear", "QueueDequeueManyV2", "queue", "size", component_types=ints)
        return graph_def


class _SessionState:
    def __init__(self, has_one_thread: bool) -> None:
        self.has_one_thread = has_one_thread
        self.idle: dict[tuple[str, ...], list[_Tripwire]] = {}
        self.spoiled_iterators: set[str] = set()
        self.iterator_uses: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        self.is_usable = True


class SessionHooks:
    def __init__(self, patches: Patches) -> None:
        self._tf = names = private.Sessions()
        self._states: weakref.WeakKeyDictionary[Any, _SessionState] = weakref.WeakKeyDictionary()
        self._shared_pool_has_one_thread: bool | None = None
        self._plain_run = plain_run = getattr(names.session_class, names.RUN)
        self._on_this_thread = names.buffer(v1.RunOptions(inter_op_thread_pool=-1))

        @transparent
        def run(
            session: Any, options: Any, feeds: Any, fetches: Any, targets: Any, metadata: Any
        ) -> Any:
            scope = ambient.current().scope
            ops, state = self._prepare(session, fetches, targets)
            # A trace or a partition graph would show the tripwire.
            traced = metadata is not None and options is not None and self._is_traced(options)
            wire = self._take(session, state, ops) if scope and not traced else None
            if scope is None or wire is None:
                return plain_run(session, options, feeds, fetches, targets, metadata)
            since = scope.last_raised
            try:
                all_targets = [*targets, wire.wait, wire.release]
                # A loop would keep a pool's only thread, and the tripwire would never be set.
                where = (
                    self._on_this_thread if options is None and state.has_one_thread else options
                )
                results = plain_run(session, where, feeds, fetches, all_targets, metadata)
                if not wire.tripped:
                    state.idle[ops].append(wire)
                    return results
            except Exception:
                if not wire.tripped and scope.last_raised == since:
                    self._recycle(session, state.idle[ops], wire)
                    raise
            self._spoil_iterators(session, state, ops)
            raise cancelled_here(since)

        self.call_code = run.__code__
        patches.replace(names.session_class, names.RUN, run)

    def cancel(self, stall: Stall) -> bool:
        """Cancel the run that the thread is in. False if it is in none."""
        calls = stall.inside(self.call_code)
        for call in calls:
            wire = call.get("wire")
            if wire and not wire.tripped and stall.take_turn():
                wire.tripped = True
                self._spoil_iterators(call["session"], call["state"], call["ops"])
                spawn("tensorflow", self._run_one, call["session"], wire, wire.close)
        return bool(calls)

    def _prepare(
        self, session: Any, fetches: Any, targets: Any
    ) -> tuple[tuple[str, ...], _SessionState]:
        name = self._tf.operation_name
        ops = tuple(sorted({*(name(fetch.oper) for fetch in fetches), *map(name, targets)}))
        if (state := self._states.get(session)) is None:
            state = self._states.setdefault(session, _SessionState(self._has_one_thread(session)))
        if state.spoiled_iterators:
            uses = _iterator_uses(session, state, ops)
            state.spoiled_iterators -= {iterator for kind, iterator in uses if kind in _RESETS}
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

    def _take(self, session: Any, state: _SessionState, ops: tuple[str, ...]) -> _Tripwire | None:
        idle = state.idle.setdefault(ops, [])
        with contextlib.suppress(IndexError):
            while (wire := idle.pop()).tripped:  # in the instant that its run ended
                continue
            return wire
        if not state.is_usable or session.sess_str or self._tf.is_closed(session):
            return None
        try:
            return _Tripwire(self._tf, session, ops)
        except Exception as error:
            state.is_usable = False
            note(f"Runs of this TensorFlow session cannot be stopped ({summarize(error)}).")
            return None

    def _recycle(self, session: Any, idle: list[_Tripwire], wire: _Tripwire) -> None:
        """A failed run may have left its item behind, which would let the next wait off early."""
        if self._run_one(session, wire, wire.clear):
            idle.append(wire)

    def _run_one(self, session: Any, keep_alive: _Tripwire, target: Any) -> bool:
        # On this thread, as the run that is being cancelled may occupy all of the session's.
        try:
            self._plain_run(session, self._on_this_thread, {}, [], [target], None)
        except (tf.errors.OpError, RuntimeError):  # the session was closed meanwhile
            return False
        return True

    def _spoil_iterators(self, session: Any, state: _SessionState, ops: tuple[str, ...]) -> None:
        state.spoiled_iterators |= {iterator for _, iterator in _iterator_uses(session, state, ops)}


def _iterator_uses(
    session: Any, state: _SessionState, ops: tuple[str, ...]
) -> list[tuple[str, str]]:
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
