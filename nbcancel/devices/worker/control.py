"""In a worker: the thread that takes cancels, and the step that stands in for the caller's.

Under a force this thread vouches for the worker for as long as the main thread runs Python. If
native code holds the GIL or the main thread, it falls silent, and the caller kills the worker.
"""

from __future__ import annotations

import _thread
import contextlib
import selectors
import signal
import sys
import threading
import time
from types import FrameType

from nbcancel._util import call_and_log, platform, spawn
from nbcancel.cancel import CancellationManager, GracePeriods, Level, alarm, frames
from nbcancel.devices.wire.channel import Channel
from nbcancel.devices.wire.protocol import NOTE, PROBE
from nbcancel.steps import Step, activity

from . import imported_packages, native_work
from .thread_limit import ThreadLimit

_TICK_SECONDS = 0.1
_PROBE_SECONDS = 0.005
# Sending back what a stopped cell changed may hold the GIL for a while, and is worth the wait.
_WRAP_UP_SECONDS = 1.0


class StandIn(Step):
    """What the work sees as its step. Notes and shields go on to the real one."""

    def __init__(self, jobs: Channel, control: Control) -> None:
        super().__init__(0, "", "", CancellationManager(), GracePeriods())
        self.number = 0
        self.is_unpacked = False
        self._jobs = jobs
        self._control = control

    def stand_in(self, number: int, real: tuple[int, str, str, float, float]) -> None:
        self.number = number
        (
            self.id,
            self.name,
            self.device,
            self.grace_periods.grace,
            self.grace_periods.shield_limit,
        ) = real

    def note(self, text: str) -> None:
        if self._control.step is self:
            with contextlib.suppress(OSError):
                self._jobs.send(text, NOTE)
        else:
            super().note(text)

    def announce(self, what: activity.Activity) -> None:
        self._control.channel.offer(("announce", self.number, what))

    def set_shielded(self, key: object, shielded: bool) -> None:
        with self._guard:
            before = bool(self._shields)
            super().set_shielded(key, shielded)
            if before != bool(self._shields):
                self._control.channel.offer(("shield", self.number, not before))


class Control:
    """Make it on the main thread."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.step: StandIn | None = None
        self._lock = threading.Lock()
        self._last_stop: tuple[int, Level, object] = (0, Level.NONE, None)
        self._limit = ThreadLimit()
        self._threads: int | None = None
        self._last_share: tuple[int, int | None] = (0, None)
        self._is_limiting = False
        self._python_ran = self._is_wrapping_up = False
        self._has_leftovers = False
        self._progress: object = None
        self._modules_seen = self._modules_told = len(sys.modules)
        signal.signal(PROBE, self._on_probe)
        thread = spawn("control", self._run)
        channel.offer(("hello", thread.native_id))

    def begin(self, step: StandIn, threads: int | None) -> None:
        with self._lock:  # what is said about a job may overtake the job itself
            self.step, self._progress = step, None
            number, level, reason = self._last_stop
            self._threads = self._last_share[1] if self._last_share[0] == step.number else threads
        if number == step.number:
            step.manager.escalate(level, reason)
        self._apply_limit()

    def end(self) -> None:
        self.step = None

    def tell_imports(self) -> None:
        if self._modules_told != len(sys.modules):
            self._modules_told = len(sys.modules)
            self.channel.offer(("imported", imported_packages.Report.here()))

    def wait_for_leftovers(self) -> None:
        """A cancelled step has not stopped while its native work goes on."""
        while native_work.are_busy():
            self._has_leftovers = True
            time.sleep(0.01)
        self._has_leftovers = False

    def _run(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self.channel.socket, selectors.EVENT_READ)
        while True:
            forced = self.step is not None and self.step.manager.is_forced
            if selector.select(_PROBE_SECONDS if forced else _TICK_SECONDS):
                try:
                    kind, *arguments = self.channel.receive()
                except OSError:
                    return
                call_and_log(getattr(self, f"_on_{kind}"), *arguments)
            call_and_log(self._tick)

    def _on_stop(self, number: int, level: Level, reason: object) -> None:
        with self._lock:
            self._last_stop = number, level, reason
            step = self.step
        self._python_ran = False
        if step and step.number == number:
            step.manager.escalate(level, reason)
            alarm.refresh()  # this thread may not get the GIL again
        self.channel.offer(("stop_heard", number))

    def _on_share(self, number: int, threads: int | None) -> None:
        with self._lock:
            self._last_share = number, threads
            if self.step and self.step.number == number:
                self._threads = threads
                if signal.getsignal(PROBE) == self._on_probe:
                    _thread.interrupt_main(PROBE)  # between bytecodes no library is mid-call
        self.channel.offer(("shared", number, threads))

    def _on_look(self, number: int, with_children: bool) -> None:
        step = self.step
        is_running = step is not None and step.number == number
        seen = activity.of_step(step, with_children) if step and is_running else activity.Activity()
        self.channel.offer(("activity", number, seen))

    def _tick(self) -> None:
        step = self.step
        if step is None:
            return
        if step.manager.is_forced:
            self._vouch(step)
            return
        if step.progress != self._progress:
            self._progress = step.progress
            self.channel.offer(("progress", step.number, self._progress))
        # A step may import and then be killed, so tell as soon as the imports have paused.
        if self._modules_seen == len(sys.modules):
            self.tell_imports()
        self._modules_seen = len(sys.modules)

    def _vouch(self, step: StandIn) -> None:
        if not step.is_unpacked:
            return
        if self._has_leftovers or native_work.are_stuck():
            self.channel.offer(("stuck", step.number))
            return
        main = threading.main_thread().ident or 0
        ran, self._python_ran = self._python_ran, False
        if ran:
            seconds = _WRAP_UP_SECONDS if self._is_wrapping_up else 0.0
            self.channel.offer(("alive", step.number, seconds))
        if signal.getsignal(PROBE) != self._on_probe:
            return
        if sys.platform == "win32" or platform.WITHOUT_SIGNALS:
            _thread.interrupt_main(PROBE)
        else:
            signal.pthread_kill(main, PROBE)

    def _on_probe(self, signal_number: int, frame: FrameType | None) -> None:
        self._is_wrapping_up = not frames.is_interruptible(frame)
        self._python_ran = True
        self._apply_limit()

    def _apply_limit(self) -> None:
        if not self._is_limiting:
            self._is_limiting = True
            call_and_log(self._limit.set, self._threads)
            self._is_limiting = False
