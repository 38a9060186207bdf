"""Gets forced Python code out of loops that swallow ``Cancelled``.

Raising again does not do that: ``while True: try: sleep(1) except: pass`` is always inside its
``try`` when the exception lands. So the stack is traced, and the error is raised at the jump that
would start the loop's next round. A signal may raise at those jumps too, so no ``with`` block
loses its exit, and a handler that is still dealing with the error is left to finish.

The same gets a first cancel into a loop that lets go of the GIL only inside nbcancel's own code:
every signal finds it there, where nothing may be raised. So too where Cython drops the error.
"""

from __future__ import annotations

import opcode
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

from .frames import entry_to_ours
from .tasks import is_cancellation

_JUMPS_BACK = [name for name in opcode.opmap if "JUMP_BACKWARD" in name]
_LOOP_JUMPS = frozenset(opcode.opmap[name] for name in _JUMPS_BACK if "NO_INTERRUPT" not in name)
_SUSPENSIONS = frozenset({opcode.opmap["YIELD_VALUE"], opcode.opmap["RESUME"]})


class _Tracing(threading.local):
    """Keeps a thread traced while anybody needs that. Its tasks may end in any order."""

    def __init__(self) -> None:
        self._users: list[Callable[[FrameType], None]] = []
        self._replaced: Any = None

    def join(self, on_call: Callable[[FrameType], None]) -> None:
        if not self._users:
            self._replaced = sys.gettrace()
        if on_call not in self._users:
            self._users.append(on_call)
        sys.settrace(self._on_call)

    def leave(self, on_call: Callable[[FrameType], None]) -> None:
        if on_call in self._users:
            self._users.remove(on_call)
            sys.settrace(self._on_call if self._users else self._replaced)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> None:
        for on_call in self._users:
            on_call(frame)


_tracing = _Tracing()


def raise_on_return(frame: FrameType, make_error: Callable[[], BaseException]) -> None:
    """Have a running function of this thread end in an error, however it ends."""
    earlier = sys.gettrace()

    def on_call(frame: FrameType, event: str, arg: object) -> None:
        """Nothing that is called meanwhile is traced."""

    def on_event(frame: FrameType, event: str, arg: object) -> Any:
        if event != "return":
            return on_event
        if sys.gettrace() is on_call:
            sys.settrace(earlier)
        raise make_error()

    frame.f_trace = on_event
    sys.settrace(on_call)


class LoopBreaker:
    """Raises ``error_for(frame)`` at the loop jumps of frames. Use it on the traced thread."""

    def __init__(self, error_for: Callable[[FrameType], BaseException | None]) -> None:
        self._error_for = error_for
        self._frames: dict[FrameType, Any] = {}
        self._missed_in: FrameType | None = None

    def keeps_missing(self, top: FrameType) -> bool:
        """Note a signal that could not raise. True if the last was in another call of ours."""
        earlier, self._missed_in = self._missed_in, entry_to_ours(top) or self._missed_in
        return earlier is not None and earlier is not self._missed_in

    def trace(self, frames: Iterable[FrameType]) -> None:
        for frame in frames:
            self._frames.setdefault(frame, frame.f_trace)
            frame.f_trace_opcodes = True
            frame.f_trace = partial(self._on_event, _Rearm(self, frame))
        if self._frames:
            _tracing.join(self._on_call)

    def remove(self) -> None:
        frames, self._frames, self._missed_in = self._frames, {}, None
        for frame, replaced in frames.items():
            frame.f_trace = replaced
            frame.f_trace_opcodes = False
        _tracing.leave(self._on_call)

    def _on_call(self, frame: FrameType) -> None:
        # A handler that retries by calling its own function loops without a jump.
        caller = frame.f_back
        if caller in self._frames and caller.f_code is frame.f_code and _is_handling_cancel():
            self._raise_at(caller)

    def _on_event(self, rearm: _Rearm, frame: FrameType, event: str, arg: object) -> None:
        was_unwinding, rearm.is_unwinding = rearm.is_unwinding, event == "exception"
        del rearm  # or the traceback would keep it alive
        instruction = frame.f_code.co_code[frame.f_lasti]
        if event == "opcode" and instruction in _LOOP_JUMPS and not _is_handling_cancel():
            self._raise_at(frame)
        elif event == "return" and (was_unwinding or instruction not in _SUSPENSIONS):
            self._frames.pop(frame, None)
            if not self._frames:  # tracing would slow what comes next, such as a traceback
                _tracing.leave(self._on_call)

    def _raise_at(self, frame: FrameType) -> None:
        if error := self._error_for(frame):
            raise error


class _Rearm:
    """Python drops a trace function that raises. Dropping it drops this, which puts it back."""

    def __init__(self, breaker: LoopBreaker, frame: FrameType) -> None:
        self._breaker = breaker
        self._frame = frame
        self.is_unwinding = False

    def __del__(self) -> None:
        if self._frame in self._breaker._frames and sys.gettrace() is None:
            self._breaker.trace([self._frame] if self._frame.f_trace is None else [])


def _is_handling_cancel() -> bool:
    error = sys.exception()
    for _ in range(100):  # hand-made chains can be circular
        if error is None or is_cancellation(error):
            break
        error = error.__context__
    return is_cancellation(error)
