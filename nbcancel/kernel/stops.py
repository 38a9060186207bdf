"""Turns the front end's Stop, a SIGINT, into a cancel of the running cell.

Invariant: each press is counted once, by whoever reads it from one socket first. Three parties
write there, because each is blind to some presses:

- Python's C-level handler, through ``set_wakeup_fd``. A thread reads that even while the main
  thread is in native code. Other code may take that descriptor over.
- Our Python-level handler, which runs late or, if the cell has replaced it, never.
- The supervisor, for cells that have set SIGINT to be ignored. Where there is none, a watchdog
  process in the kernel's group does that.
"""

from __future__ import annotations

import contextlib
import ctypes
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from IPython.core.events import EventManager

from nbcancel import _util
from nbcancel._util import Participant, Patches, Recovery, Stage, on_main_thread, participants
from nbcancel.cancel import PRESS_SECONDS, Expired, Level, Presses, Scope, deliveries, frames
from nbcancel.steps import Step

from . import private_names, watchdog

_HANDLER_RAN = 255
_GETSIG = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
_c_level_handler = _GETSIG(("PyOS_getsig", ctypes.pythonapi))


class StopListener(Participant):
    """Hears the presses of Stop. Make it, start it and stop it on the main thread."""

    stage = Stage.TIMERS

    def __init__(self, kernel: Any) -> None:
        self._kernel: Any = kernel if private_names.has_signal_hooks(kernel) else None
        self._patches = Patches()
        self._lock = threading.RLock()
        self._handler = self._on_sigint
        self._python_c_handler = None
        self._listening = False
        self._request = ""
        self._step: Step | None = None
        self._held_press = False
        self._presses = Presses()
        self._last_signal = -PRESS_SECONDS
        self._awaiting_handler = False
        self._left_to_foreign_handler: list[Scope] = []

    def start(self, *, has_supervisor: bool) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._listening = True
        participants.add(self)
        if not has_supervisor:
            watchdog.start(self._writer)
        self._thread = _util.spawn("stops", self._watch)
        if self._kernel:
            self._patches.replace(self._kernel, "pre_handler_hook", self._before_request)
            private_names.keep_sigint_handler_while_awaiting(self._kernel, self._patches)

    def stop(self) -> None:
        self._patches.undo()
        self._give_signals_back()
        self._listening = False
        self._writer.send(b"\0")
        self._thread.join()
        self._close_sockets()

    def before_snapshot(self) -> set[int]:
        return {self._reader.fileno(), self._writer.fileno()}

    def unread_presses(self) -> int:
        """How many the kernel has yet to read. For a snapshot, which shares the socket with it."""
        with contextlib.suppress(BlockingIOError):
            return self._reader.recv(4096, socket.MSG_PEEK).count(signal.SIGINT)
        return 0

    def note_press(self) -> None:
        """The supervisor has seen a press, which counts if no handler of ours hears it."""
        with contextlib.suppress(OSError):
            self._writer.send(bytes([watchdog.SAW_SIGINT]))

    def after_fork(self, is_snapshot: bool) -> None:
        """A forked child gets stock signals, and must not report its own to the kernel."""
        if is_snapshot:
            signal.set_wakeup_fd(-1)
            return
        self._give_signals_back()
        self._listening = False
        self._close_sockets()

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        self._lock = threading.RLock()
        self._step = None  # the presses that are still unread have done their work
        self._take_signals(self._request)
        self._thread = _util.spawn("stops", self._watch)

    @contextlib.contextmanager
    def aimed_at(self, step: Step) -> Iterator[None]:
        """Have Stop cancel ``step`` during the block, if it is on the main thread."""
        if not on_main_thread():
            yield
            return
        if not self._kernel and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._take_signals("execute_request")
        with self._lock:
            self._step, self._presses = step, Presses()
            if self._held_press:
                self._press()
        try:
            yield
        finally:
            with self._lock:
                self._step, self._held_press = None, False
                self._left_to_foreign_handler = []
            if not self._kernel:
                self._give_signals_back()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """For work on the main thread of a kernel that may be idle, and then ignores Stop."""
        request, is_idle = self._request, signal.getsignal(signal.SIGINT) is not self._handler
        if not self._kernel or (request == "execute_request" and not is_idle):
            yield
            return
        replaced = self._take_signals("execute_request")
        try:
            yield
        finally:
            self._request = request
            signal.signal(signal.SIGINT, replaced)

    def _before_request(self) -> None:
        if self._listening and on_main_thread():
            request = self._kernel.get_parent("shell").get("header", {}).get("msg_type", "")
            private_names.restore_after_request(self._kernel, self._take_signals(request))

    def _take_signals(self, request: str) -> Any:
        with self._lock:
            self._read()  # presses from before this request are not for it
            self._request, self._held_press, self._awaiting_handler = request, False, False
        taken = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if taken not in (-1, self._writer.fileno()):
            signal.set_wakeup_fd(taken)
        replaced = signal.signal(signal.SIGINT, self._handler)
        self._python_c_handler = _c_level_handler(signal.SIGINT)
        return replaced

    def _give_signals_back(self) -> None:
        if not self._listening:
            return
        if (taken := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(taken)
        if signal.getsignal(signal.SIGINT) is self._handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_sigint(self, signal_number: int, frame: FrameType | None) -> None:
        if not self._listening or self._request != "execute_request":
            raise KeyboardInterrupt  # a widget's callback or a completion, as on a stock kernel
        with contextlib.suppress(OSError):
            self._writer.send(bytes([_HANDLER_RAN]))
        # In our own code this thread may hold any of our locks, so the other thread must do it.
        if frames.is_interruptible(frame):
            with self._lock:
                self._read()
            deliveries.on_signal(signal_number, frame)
        if _is_in_event_hook(frame):
            raise KeyboardInterrupt

    def _watch(self) -> None:
        selector = select.poll() if hasattr(select, "poll") else None  # select() has an fd limit
        if selector:
            selector.register(self._reader, select.POLLIN)
        while self._listening:
            selector.poll() if selector else select.select([self._reader], [], [])
            with self._lock:
                _util.call_and_log(self._read)

    def _read(self) -> None:
        try:
            reports = self._reader.recv(4096) if self._listening else b""
        except BlockingIOError:
            return
        for report in reports:
            if report == signal.SIGINT:
                self._awaiting_handler = True
                self._last_signal = time.monotonic()
                self._press()
            elif report == _HANDLER_RAN:
                if not self._awaiting_handler:
                    self._press()
                self._awaiting_handler = False
                self._take_delivery_back()
            elif report == watchdog.SAW_SIGINT and self._is_deaf():
                self._press()

    def _is_deaf(self) -> bool:
        heard = time.monotonic() - self._last_signal < PRESS_SECONDS
        replaced = _c_level_handler(signal.SIGINT) != self._python_c_handler
        return self._step is not None and replaced and not heard

    def _press(self) -> None:
        step, presses = self._step, self._presses
        if step is None:
            _util.debug("a press came with no step to aim it at")
            self._held_press = True
            return
        # The Cancel button counts, and a deadline does not.
        timed_out = isinstance(step.manager.reason, Expired)
        counts = presses.count(Level.NONE if timed_out else step.manager.level)
        _util.debug("a press for step %d; counts: %s, level %d", step.id, counts, presses.level)
        if not counts:
            return
        if presses.level is Level.CANCEL and signal.getsignal(signal.SIGINT) is not self._handler:
            # The cell has said what an interrupt means to it, and the first one is its to handle.
            self._left_to_foreign_handler = [s for s in deliveries.main_scopes if not s.delivered]
            for open_scope in self._left_to_foreign_handler:
                open_scope.delivered = True
        step.request_stop(presses.level, "Stop was pressed")

    def _take_delivery_back(self) -> None:
        """The cell's handler has passed the interrupt on to the one that it replaced."""
        scopes, self._left_to_foreign_handler = self._left_to_foreign_handler, []
        for open_scope in scopes:
            open_scope.deliver_again()

    def _close_sockets(self) -> None:
        participants.remove(self)
        self._reader.close()
        self._writer.close()


def _is_in_event_hook(frame: FrameType | None) -> bool:
    """Whether IPython is calling a hook, such as the one that draws a cell's figures."""
    for outer in frames.outwards(frame):
        if frames.is_ours(outer) or outer.f_back is None:
            break
        if outer.f_back.f_code is EventManager.trigger.__code__:
            return True
    return False
