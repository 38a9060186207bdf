"""TensorFlow: stops functions, blocking eager ops, iterators and v1 sessions."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from types import CodeType, FrameType

from nbcancel._util import debug
from nbcancel.adapters.native_calls.blocked_calls import BlockedCall, BlockedCallAdapter
from nbcancel.adapters.registry import warn_once
from nbcancel.cancel import Cancelled, frames, interrupts

from . import private_api
from .eager import EagerHooks
from .v1_sessions import SessionHooks

_PYTHON_OPS_AFTER = 0.04
_REPORT_AFTER = 0.4


class TensorFlowAdapter(BlockedCallAdapter):
    """Has the part that knows a blocked call cancel it, and says so if that does not work."""

    # A training step that is nearly done may finish, so that it updates all weights or none.
    wait_seconds = 0.02

    def install(self) -> None:
        names = private_api.EagerApi()
        self._python_ops = PythonOps(names.python_op_code)
        self._parts: list[EagerHooks | SessionHooks] = [EagerHooks(self, names)]
        private_api.exempt_from_autograph(self, "nbcancel")
        try:
            self._parts.append(SessionHooks(self))
        except (AttributeError, ImportError, OSError) as error:
            warn_once(self.module, "Stop cannot reach into TensorFlow's v1 sessions", error)
        super().install()

    def interrupt(self, call: BlockedCall) -> None:
        in_calls = [part.cancel(call) for part in self._parts]
        if not any(in_calls):
            return
        if call.seconds > _PYTHON_OPS_AFTER:
            self._python_ops.stop(call, {part.call_code for part in self._parts})
        if call.seconds > _REPORT_AFTER:
            call.note_once(
                "TensorFlow has not stopped. It cannot stop inside XLA code (jit_compile=True), "
                "one long op or a blocked Python function, nor a remote or traced "
                "Session.run. Under %%step, a second Stop ends those too."
            )


class PythonOps:
    """Stops the generator or ``py_function`` that a cancelled call is still waiting for, once.

    TensorFlow runs those on its own threads and does not say for whom. So one is stopped only if it
    can be nobody else's: no other thread is in TensorFlow, and it is the only one. A force takes
    them all.
    """

    def __init__(self, outermost: CodeType) -> None:
        self._outermost = outermost
        self._told: weakref.WeakKeyDictionary[BlockedCall, set[int]] = weakref.WeakKeyDictionary()

    def stop(self, call: BlockedCall, hooks: Collection[CodeType]) -> None:
        others = [top for top in call.uncancelled_frames() if not self._is_python_op(top)]
        if any(frame.f_code in hooks for top in others for frame in frames.outwards(top)):
            return
        tops = interrupts.top_frames()
        running = {thread_id: top for thread_id, top in tops.items() if self._is_python_op(top)}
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
