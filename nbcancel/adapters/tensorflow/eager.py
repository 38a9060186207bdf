"""Runs ``tf.function``s and blocking eager ops under one of TensorFlow's cancellation managers.

Invariant: a manager serves one call at a time, and is used again only after a success, as a
failing op cancels it too. So a cancel ends one call: other threads, and clean-up code, go on.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nbcancel._util import Patches
from nbcancel.adapters.native_calls.blocked_calls import Stall, owed_here, swallowed_here
from nbcancel.cancel import context, transparent

from . import private_api

SPOILED = (
    "this iterator was cancelled while it was being read, and has lost its place in the data: "
    "make a new one, or initialize or restore it"
)

_ITERATOR_TYPE = re.compile(r'type="[^"]*Iterator')
_GET_NEXT = "IteratorGetNext"
RESETS = {"DeserializeIterator", "MakeIterator", "MultiDeviceIteratorInit"}
_HARMLESS = {"DeleteIterator", "DeleteMultiDeviceIterator", "SerializeIterator"}
# Ops that can wait or loop for ever. The fast path, which other ops keep, takes no manager.
_BLOCKING = {
    _GET_NEXT,
    "CollectiveAllToAllV2",
    "CollectiveBcastRecvV2",
    "CollectiveBcastSendV2",
    "CollectiveGatherV2",
    "CollectiveReduceV2",
    "DatasetToSingleElement",
    "DatasetToTFRecord",
    "IteratorGetNextAsOptional",
    "IteratorGetNextSync",
    "MultiDeviceIteratorGetNextFromShard",
    "QueueDequeueManyV2",
    "QueueDequeueUpToV2",
    "QueueDequeueV2",
    "QueueEnqueueManyV2",
    "QueueEnqueueV2",
    "ReduceDataset",
    "SaveDataset",
}
_DIVERTED = _BLOCKING | RESETS


class _Switch:
    __slots__ = ("manager", "thrown")

    def __init__(self, manager: object) -> None:
        self.manager = manager
        self.thrown = False


# These outlive the adapter: in asynchronous mode TensorFlow uses a manager after its call.
_idle_by_thread: dict[int, _Switch] = {}
_recent: deque[_Switch] = deque(maxlen=1000)


class EagerHooks:
    def __init__(self, patches: Patches, names: private_api.Eager) -> None:
        self._tf = names
        self._spoiled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._any_spoiled = False
        plain_execute = getattr(names.bindings, names.EXECUTE)
        plain_fast_path = getattr(names.bindings, names.FAST_PATH)

        @transparent
        def execute(
            ctx: Any, device: str, op: str | bytes, inputs: Any, attrs: Any, count: int
        ) -> Any:
            if self._any_spoiled:
                self._check_iterators(op, inputs)
            scope = context.current().scope
            if scope is None:
                return plain_execute(ctx, device, op, inputs, attrs, count)
            me = threading.get_ident()
            switch = _idle_by_thread.pop(me, None)
            if switch is None or switch.thrown or names.is_cancelled(switch.manager):
                _recent.append(switch := _Switch(names.new_manager()))
            since = scope.last_raised
            try:
                outputs = names.execute_cancelable(
                    ctx, device, op, inputs, attrs, switch.manager, count
                )
                if not switch.thrown:  # a cancelled iterator can answer "no more data"
                    _idle_by_thread[me] = switch
                    return outputs
            except Exception:
                # Cancelled may have been raised in a py_function, and have come out as an OpError.
                if not switch.thrown and scope.last_raised == since:
                    raise
            raise self._stopped(inputs, since)

        @transparent
        def fast_path(*args: Any) -> Any:
            if args[1] not in _DIVERTED:
                return plain_fast_path(*args)
            if args[1] == _GET_NEXT and type(args[3]) is names.eager_tensor:
                # The slow path would convert the attributes anew for every element.
                context = args[0]
                if not context.op_callbacks and type(args[5]) is list:
                    handle, attrs = names.handle_of(context), args[4:]
                    device = context.device_name
                    return execute(handle, device, _GET_NEXT, [args[3]], attrs, len(args[5]))
            raise names.use_slow_path

        self.call_code = execute.__code__
        patches.replace(names.bindings, names.EXECUTE, execute)
        names.divert_fast_path(patches, fast_path)

    def cancel(self, stall: Stall) -> bool:
        """Cancel the call that the thread is in. False if it is in none."""
        calls = [call for call in stall.inside(self.call_code) if "since" in call]
        for call in calls:
            switch = call["switch"]
            if not switch.thrown and stall.take_turn():
                switch.thrown = True
                self._spoil_iterators(call["inputs"])
                self._tf.start_cancel(switch.manager)
        return bool(calls)

    def _stopped(self, inputs: Sequence[Any], since: float) -> BaseException:
        self._spoil_iterators(inputs)
        return cancelled_here(since)

    def _spoil_iterators(self, inputs: Sequence[Any]) -> None:
        for tensor in inputs:
            is_resource = type(tensor) is self._tf.eager_tensor and tensor.dtype == tf.resource
            if is_resource and _ITERATOR_TYPE.search(repr(tensor)):
                self._spoiled[id(tensor)] = tensor
                self._any_spoiled = True

    def _check_iterators(self, op: str | bytes, inputs: Sequence[Any]) -> None:
        self._any_spoiled = bool(self._spoiled)
        name = op.decode() if isinstance(op, bytes) else op
        for key in set(self._spoiled).intersection(map(id, inputs)):
            if name in RESETS:
                self._spoiled.pop(key, None)
            elif name not in _HARMLESS:
                raise tf.errors.CancelledError(None, None, SPOILED)


def cancelled_here(since: float) -> BaseException:
    """What to raise from a call that was cut short."""
    # The last is for a thread that put up a shield in the instant of the cancel.
    return (
        owed_here()
        or swallowed_here(since)
        or tf.errors.CancelledError(None, None, "the call was cancelled")
    )
