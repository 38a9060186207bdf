"""Stops the generator or ``py_function`` that a cancelled TensorFlow call is still waiting for.

TensorFlow runs those on its own threads and does not say for whom. So one is stopped only if it can
be nobody else's: no other thread is in TensorFlow, and it is the only one. A force takes them all.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from types import CodeType, FrameType

from nbcancel._util import debug
from nbcancel.adapters.native_calls.blocked_calls import BlockedCall
from nbcancel.cancel import Cancelled, frames, interrupts


class PythonOps:
    """Raises ``Cancelled`` on TensorFlow's threads, once for each blocked call."""

    def __init__(self, outermost: CodeType) -> None:
        self._outermost = outermost
        self._told: weakref.WeakKeyDictionary[BlockedCall, set[int]] = weakref.WeakKeyDictionary()

    def stop(self, call: BlockedCall, hooks: Collection[CodeType]) -> None:
        others = [top for top in call.uncancelled_frames() if not self._is_python_op(top)]
        if any(frame.f_code in hooks for top in others for frame in frames.outwards(top)):
            return
        running = {
            thread_id: top
            for thread_id, top in interrupts.top_frames().items()
            if self._is_python_op(top)
        }
        if len(running) > 1 and not call.scope.manager.is_forced:
            return
        told = self._told.setdefault(call, set())
        for thread_id in running.keys() - told:
            if self._raise_in(thread_id, running[thread_id]):
                debug("raised Cancelled in a Python op on thread %d", thread_id)
                told.add(thread_id)

    def _is_python_op(self, top: FrameType) -> bool:
        return list(frames.outwards(top))[-1].f_code is self._outermost

    def _raise_in(self, thread_id: int, top: FrameType) -> bool:
        if not frames.is_interruptible(top) or frames.is_fragile(top):
            return False
        raise_in_thread, wake = interrupts.async_raiser(), interrupts.waker(top)
        if interrupts.top_frame(thread_id) is not top:
            return False
        raise_in_thread(thread_id, Cancelled)
        if wake:
            wake()
        return True
