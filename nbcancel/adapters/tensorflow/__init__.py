"""TensorFlow: stops functions, blocking eager ops, iterators and v1 sessions."""

from __future__ import annotations

from nbcancel.adapters.native_calls.blocked_calls import Stall, StallAdapter
from nbcancel.adapters.registry import _warn_once
from nbcancel.cancel import summarize

from . import private_api
from .eager import EagerHooks
from .python_ops import PythonOps
from .v1_sessions import SessionHooks

# A training step that is nearly done may finish, so that it updates all weights or none.
_PATIENCE = 0.02
_PYTHON_OPS_AFTER = 0.04
_DEAF_AFTER = 0.4


class TensorFlowAdapter(StallAdapter):
    module = "tensorflow"

    def install(self) -> None:
        names = private_api.Eager()
        self._python_ops = PythonOps(names.python_op_code)
        self._parts: list[EagerHooks | SessionHooks] = [EagerHooks(self.patches, names)]
        private_api.exempt_from_autograph(self.patches, "nbcancel")
        try:
            self._parts.append(SessionHooks(self.patches))
        except (AttributeError, ImportError, OSError) as error:
            problem = f"Stop cannot reach into TensorFlow's v1 sessions ({summarize(error)})"
            _warn_once(self.module, problem)
        super().install()

    def on_stall(self, stall: Stall) -> None:
        if stall.seconds < _PATIENCE:
            return
        in_calls = [part.cancel(stall) for part in self._parts]
        if not any(in_calls):
            return
        if stall.seconds > _PYTHON_OPS_AFTER:
            self._python_ops.stop(stall, {part.call_code for part in self._parts})
        if stall.seconds > _DEAF_AFTER:
            stall.note_once(
                "TensorFlow has not stopped. It cannot stop inside XLA code (jit_compile=True), "
                "one long op or a blocked Python function, nor a remote or traced "
                "Session.run. Under %%step, a second Stop ends those too."
            )
