"""The running plain cell, as the supervisor sees it. It speaks for a kernel whose GIL is held."""

from __future__ import annotations

import functools
import math
import signal
import time
from collections.abc import Callable

from nbcancel._util import debug, format_duration, memory, procfs
from nbcancel._util.cell_source import CellSource
from nbcancel._util.libc import libc
from nbcancel.cancel import PRESS_SECONDS, Expired, Level, Presses, presses

from . import line
from .memory_watch import MemoryWatch
from .messages import Message
from .output_area import LINE_SECONDS, ShownAdvice
from .protocol import CellStart, Look, Order, SharedState
from .relay import Relay
from .silence import Silence

_LOOK_SECONDS = 0.1
_FORCED_LOOK_SECONDS = 0.01
# Silence must have been seen by the time that the line is due.
_FIRST_LOOK_SECONDS = LINE_SECONDS - 3 * _LOOK_SECONDS
# Formatting an error holds the GIL for long stretches, and ends by itself unless a repr hangs.
_SHOWING_ERROR_SECONDS = 5.0
# So does pickling. It has frozen once it has held the GIL this long and filled no more memory.
_PACKING_SECONDS = 15.0
_PROGRESS_BYTES = 1 << 20


class WatchedCell:
    """That cell, from its start until its request is idle."""

    def __init__(
        self,
        start: CellStart,
        request: Message,
        memory_watch: MemoryWatch,
        shared: SharedState,
        relay: Relay,
        tell_kernel: Callable[..., None],
    ) -> None:
        self.start, self.request, self.memory = start, request, memory_watch
        self.line = line.Line(relay, request.header)
        self._shared, self._relay, self._tell = shared, relay, tell_kernel
        self._silence = Silence(memory_watch.kernel, shared, lambda: tell_kernel("ping"))
        self._began, self._cancelled_at = time.monotonic(), math.inf
        self._size, self._resized_at = 0, self._began
        # The second leaves out clicks and the kernel's cancel, which may be this very press.
        self._presses, self._presses_alone = Presses(), Presses()
        self._was_advised = self._has_wished = False
        self._countdown = presses.CountdownLine(self._write)
        self._advice = ShownAdvice(request.header, "supervisor")
        #: What a force would lose, once that is known.
        self.forecast = ""

    @property
    def is_running(self) -> bool:
        return bool(self._shared.step_id == self.start.step_id)

    def press(self) -> None:
        """Count a press of Stop, and tell the kernel, in which a library may have taken it."""
        now = time.monotonic()
        was_cancelled = now - min(self._cancelled_at, self._shared.cancelled_at) >= PRESS_SECONDS
        counts = self._presses.count(Level.CANCEL if was_cancelled else Level.NONE)
        self._cancelled_at = min(self._cancelled_at, now)
        self._shared.pressed_at = min(self._shared.pressed_at, now)
        debug("saw a press; counts: %s, level %d", counts, self._presses.level)
        if self._presses_alone.count():
            self._tell("pressed", self.start.step_id, self._presses_alone.level)

    def takes_click(self, message: Message) -> bool:
        """Act on the message, and say so, if it is a click on one of the cell's buttons."""
        content = message.content
        if (label := self.line.buttons.get(str(content.get("comm_id")))) is None:
            return False
        if not isinstance(data := content.get("data"), dict) or data.get("method") != "custom":
            return False
        debug("saw a click on %s", label)
        self._cancelled_at = min(self._cancelled_at, time.monotonic())
        if label == line.FORCE:
            self._presses.level = Level.BREAK_SHIELD
        self._tell("cancel", self.start.step_id, label == line.FORCE)
        return True

    def take_wish_for_forecast(self) -> bool:
        """True once, when a first Stop has gone unanswered for long enough."""
        cancelled_for = time.monotonic() - min(self._cancelled_at, self._shared.cancelled_at)
        shared = self._shared
        is_settled = self._reason_to_force() or shared.is_shielded or shared.is_archived
        is_settled = is_settled or shared.is_query
        is_due = cancelled_for >= PRESS_SECONDS / 2 and not (self._has_wished or is_settled)
        self._has_wished |= is_due
        return is_due

    def seconds_to_next_look(self) -> float:
        seconds = _FORCED_LOOK_SECONDS if self._reason_to_force() else _LOOK_SECONDS
        return min(seconds, self.memory.seconds_to_next_look())

    def look(self, look: Look | None) -> Order | None:
        """Say what the kernel cannot. Returns an order if the cell must be abandoned."""
        now, reason = time.monotonic(), self._reason_to_force()
        cancelled_for = now - min(self._cancelled_at, self._shared.cancelled_at)
        self._show_advice(is_forced=bool(reason))
        is_new = now - self._began < _FIRST_LOOK_SECONDS and cancelled_for < 0 and not reason
        if is_new or not self._silence.look():
            return None
        if self._shared.is_showing_error and self._silence.seconds < _SHOWING_ERROR_SECONDS:
            return None
        if self._presses.level is Level.CANCEL:
            self._interrupt_native_code()
        if look and self.start.shows_line and now - self._began >= LINE_SECONDS:
            self._paint(look, cancelled_for)
        if cancelled_for >= PRESS_SECONDS and not reason:
            self._begin_advising()
        if cancelled_for >= PRESS_SECONDS and (left := self._seconds_to_force()) is not None:
            self._countdown.show(left)
        if reason and self._shared.snapshot and not self._is_busy_packing(now):
            return Order(reason, gil_holder=self._silence.gil_holder(), place=self.place())
        return None

    def end(self, *, kernel_is_lost: bool) -> None:
        if self.memory.is_paused:
            self.memory.resume()
        self._countdown.end()
        self._advice.show("", self._send)
        if kernel_is_lost:
            ShownAdvice(self.request.header, "kernel").empty(self._send)
        self.line.end(kernel_is_lost=kernel_is_lost)

    @functools.cached_property
    def source(self) -> CellSource:
        return CellSource(str(self.request.content.get("code", "")))

    def place(self) -> str:
        """Where the cell is: somewhere in its running statement."""
        shared = self._shared
        return self.source.place(shared.first_line, shared.last_line, in_body=shared.is_in_body)

    def _interrupt_native_code(self) -> None:
        """A solver that holds the GIL may have a SIGINT handler, and the kernel cannot look."""
        kernel, shared = self.memory.kernel, self._shared
        if shared.level or shared.is_shielded or shared.has_had_sigint:
            return
        is_caught = procfs.has_signal(kernel, "SigCgt", signal.SIGINT)
        # The handler may be another thread's solver's, and would abort on this one.
        if is_caught and self._silence.is_main_thread_alone():
            debug("sending SIGINT to the main thread, which holds the GIL")
            shared.was_sent_sigint = True
            if libc.tgkill(kernel, kernel, signal.SIGINT) < 0:
                libc.kill(kernel, signal.SIGINT)  # which Linux gives to the main thread if it can

    def _is_busy_packing(self, now: float) -> bool:
        """The kernel's archive is worth a wait: no other has the cell's and the GPU's values."""
        if not self._shared.is_packing:
            return False
        if abs((size := memory.resident(self.memory.kernel)) - self._size) > _PROGRESS_BYTES:
            self._size, self._resized_at = size, now
        return min(self._silence.seconds, now - self._resized_at) < _PACKING_SECONDS

    def _reason_to_force(self) -> object | None:
        shared = self._shared
        needed = Level.BREAK_SHIELD if shared.is_shielded else Level.FORCE
        if max(self._presses.level, shared.level) >= needed:
            return "Stop was pressed"
        if (left := self._seconds_to_force()) is not None and left <= 0:
            return "Stop was pressed"
        due = max(shared.force_at, shared.break_shield_at if shared.is_shielded else 0)
        if time.monotonic() >= due:
            return Expired(shared.deadline_reason.decode(errors="replace"))
        return None

    def _seconds_to_force(self) -> float | None:
        """Until the force that stands in for a second Stop, if one is coming."""
        shared = self._shared
        left: float = shared.pressed_at + shared.force_after - time.monotonic()
        is_spared = shared.has_responded or shared.is_shielded or not shared.snapshot
        return None if is_spared or shared.level > Level.CANCEL or left == math.inf else left

    def _paint(self, look: Look, cancelled_for: float) -> None:
        elapsed = format_duration(int(time.monotonic() - self._began))
        doing = (
            "paused while the variables are saved" if self.memory.is_paused else "in native code"
        )
        left = self._seconds_to_force()
        coming = f"forced in {math.ceil(left)} s" if left and left > 0 else ""
        memory_use = self.memory.pressure.describe_if_near()
        parts = [elapsed, memory_use, coming, f"{doing} {self.place()}"]
        # Not at once, or a double click would force.
        label = line.STOPPING if cancelled_for < 0.8 * PRESS_SECONDS else line.FORCE
        state, label = ("running", line.CANCEL) if cancelled_for < 0 else ("cancelling", label)
        self.line.paint(look, state, [*filter(None, parts)], label)

    def _begin_advising(self) -> None:
        if not (self._was_advised or self._shared.was_advised):
            self._was_advised = True
            self._tell("advised", self.start.step_id)
            self._show_advice(is_forced=False)

    def _show_advice(self, *, is_forced: bool) -> None:
        """The forecast comes from here also when the kernel has given the advice itself."""
        shared, words = self._shared, ""
        has_one_stop = shared.force_after < math.inf
        if self._was_advised and not is_forced:
            way = (presses.BUTTON if has_one_stop else presses.AGAIN) if shared.snapshot else ""
            title, cost = f"cell [{self.start.number}]", self.start.advice
            words = presses.advice(title, way, cost, is_shielded=shared.is_shielded)
        if self._was_advised and has_one_stop:
            is_coming = not is_forced and self._seconds_to_force() is not None
            words = presses.advice_for_vs_code(words, will_be_forced=is_coming)
        has_advice = (self._was_advised or shared.was_advised) and not is_forced
        lines = [words and f"nbcancel: {words}", self.forecast * has_advice]
        self._advice.show("\n".join(filter(None, lines)), self._send)

    def _write(self, text: str) -> None:
        self._send("stream", {"name": "stderr", "text": text})

    def _send(self, kind: str, content: object) -> None:
        if not self._shared.is_query:
            self._relay.publish(kind, content, self.request.header)
