"""The two ways to get a running thread's attention.

The main thread gets a private signal, which wakes ``sleep``, locks and sockets, and whose handler
can look at the stack before it raises. SIGINT would not do: users and libraries replace its
handler. Any other thread, and the main one where there are no signals, gets an asynchronous
exception, which wakes nothing.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

from nbcancel._util import platform

Handler = Callable[[int, FrameType | None], None]

SIGNAL: int | None = (
    signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGURG", None)
)
_handler: Handler | None = None
_replaced: Any = None


def listen(handler: Handler) -> None:
    """Install the private signal's handler, unless it is there. Call on the main thread."""
    global _handler, _replaced
    if _handler is None and SIGNAL is not None and not platform.WITHOUT_SIGNALS:
        _replaced = signal.signal(SIGNAL, handler)
        _handler = handler


def stop_listening(silence_senders: Callable[[], None]) -> None:
    """Put the old handler back, if ours is still there. Call on the main thread."""
    global _handler
    handler, _handler = _handler, None
    silence_senders()
    if SIGNAL is not None and handler is not None and signal.getsignal(SIGNAL) is handler:
        signal.signal(SIGNAL, signal.SIG_IGN)  # discards one in flight, which would be fatal
        signal.signal(SIGNAL, _replaced or signal.SIG_DFL)


def listened_signal() -> int | None:
    """The private signal, if its handler is there. Without one it would be fatal."""
    is_ours = SIGNAL is not None and _handler is not None and signal.getsignal(SIGNAL) is _handler
    return SIGNAL if is_ours else None


def signal_main_thread() -> bool:
    """Run the handler on the main thread soon. False if signals cannot be used."""
    ident = threading.main_thread().ident
    if (number := listened_signal()) is None:
        return False
    signal.pthread_kill(ident or 0, number)
    return True


def top_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    # On 3.11 a collection during that call can deadlock. No other thread runs between these three.
    calls: list[Callable[[], Any]] = [gc.disable, sys._current_frames, gc.enable]
    # The result holds this very frame, so in a local it would make a cycle with every stack.
    return cast("dict[int, FrameType]", list(map(operator.call, calls))[1])


def top_frame(thread_id: int) -> FrameType | None:
    return top_frames().get(thread_id)


@functools.cache
def async_raiser() -> Callable[[int, type[BaseException]], int]:
    """``f(thread_id, error_class)``: a C call that keeps the GIL, so a check before it holds."""
    import ctypes

    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
    return prototype(("PyThreadState_SetAsyncExc", ctypes.pythonapi))


def withdraw_async_error(thread_id: int) -> None:
    import ctypes

    async_raiser()(thread_id, ctypes.py_object())  # type: ignore[arg-type]
    calm_interpreter()


class _Calm(BaseException):
    pass


def calm_interpreter() -> None:
    """Lower the flag that an asynchronous exception raises for all threads, by taking one here.

    Before 3.13 it stays up for as long as the target is blocked. That slows all Python code, and
    a traced thread spins on it for ever. The target raises it again when it takes the GIL.
    """
    if sys.version_info < (3, 13):
        try:
            async_raiser()(threading.get_ident(), _Calm)
            for _ in range(3):
                pass
        except _Calm:
            pass


def waker(frame: FrameType) -> Callable[[], None] | None:
    """What wakes a thread that waits in an event loop, or on an event, a queue or a future.

    These are private locals of the standard library. If they change, such a thread is merely left
    behind like one in ``sleep``.
    """
    caller = frame.f_back
    if frame.f_code.co_name == "select" and caller and caller.f_code.co_name == "_run_once":
        return getattr(caller.f_locals.get("self"), "_write_to_self", None)
    if frame.f_code is not threading.Condition.wait.__code__:
        return None
    names = frame.f_locals
    waiter = names.get("waiter")
    if waiter is None or names.get("gotit") is not False:
        return None

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # a notify() came first
            waiter.release()

    return wake
