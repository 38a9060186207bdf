"""In the caller: one worker process, from its launch until its whole tree is gone.

The thread that has a job talks to the worker directly. A monitor thread reads everything else:
output, the control channel and the keeper's reports. It alone decides that a forced worker is
stuck, so it has seen any shield that the worker reported before.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from nbcancel._util import call_and_log, platform, spawn
from nbcancel.cancel import Level
from nbcancel.devices.client.job_journal import Record
from nbcancel.devices.spawn.launcher import Launcher, blocking_pair
from nbcancel.devices.wire.channel import Channel, JobChannel, Parcel, keep_from_children
from nbcancel.devices.wire.protocol import PROBE, Ends
from nbcancel.devices.worker.imported_packages import Report
from nbcancel.steps import Activity, Inquiry, Step

from .output_reader import Output

# How long a forced worker may run no Python before it is killed.
_MOMENT = 0.04
# The same, for one that a busy machine has given no time to run in.
_STARVED_SECONDS = 0.5
# A forced worker that still runs Python after this long is not going to stop.
_FORCE_SECONDS = 5.0
_EXIT_SECONDS = 2.0
_GONE_SECONDS = 30.0
_POLL_SECONDS = 0.005
_NUDGE_SECONDS = 0.02


class WorkerProcess:
    def __init__(self, launcher: Launcher) -> None:
        self.pid: int | None = None
        self.is_ready = False
        self.is_gone = False
        self.was_forced = False
        self.exit_code: int | None = None
        self.peak_bytes = 0
        self.output = Output()
        self.record = Record.shared()
        #: Held, with ``record.is_torn`` set, while ``jobs`` may be between two messages' ends.
        self.gate = threading.Lock()
        self._launcher = launcher
        #: Called like ``watch``'s callback, for whoever waits for it to start.
        self.on_ready: Callable[[], None] | None = None
        self._gone = threading.Event()
        self._control_thread: int | None = None
        self._control_is_open = True
        self._reports = b""
        self._number = self._stop_heard_for = 0
        self._share: tuple[int, int | None] = (0, None)
        self._is_sharing = False
        self._step: Step | None = None
        self._guard = threading.RLock()
        self._forced_at = self._heard_at = self._kill_at = self._cpu_when_heard = 0.0
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._lifeline, lifeline = _pair(ours, theirs)
            jobs, their_jobs = _pair(ours, theirs)
            control, their_control = _pair(ours, theirs)
            self._woken, self._wake = blocking_pair()
            for end in (self._woken, self._wake):
                keep_from_children(ours.enter_context(end))
            ours.callback(self.output.close)
            pipes = []
            for _ in range(2):
                pipes.append(self.output.open_pipe())
                theirs.callback(os.close, pipes[-1])
            self.jobs, self._control = JobChannel(jobs), Channel(control)
            launcher.launch(Ends(lifeline, their_jobs, their_control, *pipes))
            self._resources = ours.pop_all()

    def watch(self, on_change: Callable[[], None]) -> None:
        """``on_change`` is called on the monitor thread, once it is ready and once it is gone."""
        self._on_change = on_change
        spawn("monitor", self._monitor)

    def begin(self, step: Step, order: Parcel | None) -> None:
        """Send a job, unless it is running already, and mirror ``step`` in it."""
        with self._guard:
            if order:
                self.record.number = self._number = self._number + 1
                self.record.is_shielded = False
            elif self.record.is_shielded:
                self._set_shielded(step, True)
            step.inquire = self._inquiry = Inquiry(self._ask_what_it_does, is_local=True)
            self._step = step
            self._forced_at = 0.0
        self.output.outlet = step.outlet
        step.manager.watch(self._pass_stop_on)
        if order:
            self.jobs.send_parcel(order, self._number)

    def wait_outside_gate(self) -> None:
        """Wait for the next message in a state in which a snapshot can take over."""
        if self.jobs.can_wait:
            self.record.is_torn = False
            self.gate.release()
            try:
                self.jobs.wait()
            finally:
                self.gate.acquire()
                self.record.is_torn = True

    def descriptors(self) -> set[int]:
        sockets = self._lifeline, self._woken, self._wake, self.jobs.socket, self._control.socket
        found = {end.fileno() for end in sockets} - {-1}
        with contextlib.suppress(ValueError):  # closed this instant
            found |= {pipe.fileno() for pipe in self.output.pipes}
        return found

    def take_over(self) -> bool:
        """In a fork that goes on in its parent's place; ``watch`` must follow. False if it died."""
        self.gate, self._guard, self._gone = threading.Lock(), threading.RLock(), threading.Event()
        for part in (self.jobs, self._control, self.output):
            part.take_over()
        self.on_ready, self._is_sharing = None, False
        if step := self._step:
            self._step = None
            step.manager.unwatch(self._pass_stop_on)
            self._set_shielded(step, False)
        record = self.record
        self._number, self._control_thread = record.number, record.control_thread or None
        self.is_ready = bool(record.pid and record.control_thread)
        is_alive = bool(record.pid) and psutil.pid_exists(record.pid)
        self.pid = record.pid if is_alive else None
        self._reports = b"%d\n" % record.pid if record.pid else b""
        return is_alive

    def end(self) -> None:
        with self._guard:
            step, self._step = self._step, None
            if step and step.is_shielded_by(self):
                self._set_shielded(step, False)
        if step:
            step.inquire = None
            step.manager.unwatch(self._pass_stop_on)
        self.output.drain()

    def share(self, threads: int | None) -> None:
        """Change how many threads the running job may use."""
        # One message at a time: a worker that holds its GIL reads none, and they must not pile up.
        with self._guard:
            self._share = self._number, threads
            if not self._is_sharing:
                self._is_sharing = True
                self._control.offer(("share", *self._share))

    def last_words(self) -> str:
        """Why it did not start, if it said."""
        return self._launcher.last_words()

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """Let an idle worker save its files and run its exit handlers, then see it gone."""
        self.jobs.hang_up()
        if self._step or not self.is_ready or not self.wait_until_gone(_EXIT_SECONDS):
            self.kill()
            self.wait_until_gone(_GONE_SECONDS if self.pid else _EXIT_SECONDS)

    def wait_until_gone(self, timeout: float = _GONE_SECONDS) -> bool:
        return self._gone.wait(timeout)

    def _pass_stop_on(self) -> None:
        with self._guard:
            step, number = self._step, self._number
        if step and step.manager.is_cancelled:
            reason = step.manager.reason
            text = None if reason is None else str(reason)
            self._control.offer(("stop", number, step.manager.level, text))
            with contextlib.suppress(OSError):
                self._wake.send(b".")

    def _monitor(self) -> None:
        try:
            while self._attend():
                pass
        finally:
            if self.exit_code is None and self.pid and platform.LINUX:
                with contextlib.suppress(OSError):  # the keeper was killed, and so its worker
                    os.killpg(self.pid, signal.SIGKILL)
            self.jobs.hang_up()
            self.output.close()
            self.is_gone = True
            self._changed()
            self._on_change = _nothing
            self._gone.set()

    def _changed(self) -> None:
        call_and_log(self._on_change)
        if on_ready := self.on_ready:
            on_ready()

    def close(self) -> None:
        """Call this when it is gone and no thread uses ``jobs``."""
        self._resources.close()
        # A handle, or the stack of a thread that a resume has lost, may keep this object for good.
        self.record = Record.from_buffer_copy(self.record)

    def _attend(self) -> bool:
        """Wait for something to do, and do it. False once the keeper has gone."""
        pause = self.output.resume_at - time.monotonic()
        timeout = _NUDGE_SECONDS if self._has_not_heard_its_stop() else None
        timeout = _POLL_SECONDS if self._is_forced() else timeout
        sources: list[Any] = [self._lifeline, self._woken]
        if self._control_is_open:
            sources.append(self._control.socket)
        if sys.platform == "win32":
            timeout = timeout or max(pause, 0.02)
        elif pause > 0:
            timeout = timeout or pause
        else:
            sources += self.output.pipes
        with _Selector() as selector:
            for source in sources:
                selector.register(source, selectors.EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select(timeout)]
        if self._woken in ready:
            self._woken.recv(4096)
        if self._control.socket in ready:
            self._read_control()
        elif self._lifeline in ready:
            return self._read_reports()
        else:
            self._kill_if_stuck()
        if not ready and self.pid and self._has_not_heard_its_stop():
            # A regular expression or the like holds the GIL until a signal's handler runs.
            with contextlib.suppress(OSError):
                os.kill(self.pid, PROBE)
        if pause <= 0 and not self.output.drain() and any(p in ready for p in self.output.pipes):
            # Another thread was quicker, or the worker has closed the pipe.
            self.output.resume_at = time.monotonic() + 0.02
        return True

    def _read_control(self) -> None:
        try:
            kind, *arguments = self._control.receive_whole()
        except OSError:
            self._control_is_open = False
            return
        call_and_log(getattr(self, f"_on_{kind}"), *arguments)
        if kind in ("alive", "stuck"):
            self._kill_if_stuck()

    def _read_reports(self) -> bool:
        try:
            data = self._lifeline.recv(256)
        except OSError:
            return False
        self._reports += data
        lines = self._reports.split(b"\n")[:-1]
        if lines:
            self.record.pid = self.pid = int(lines[0])
            self._check_ready()
        if len(lines) > 1:
            self.exit_code, self.peak_bytes = map(int, lines[1].split())
        return bool(data) and len(lines) < 2

    def _check_ready(self) -> None:
        if self.pid and self._control_thread and not self.is_ready:
            self.is_ready = True
            self._changed()

    def _on_hello(self, control_thread: int) -> None:
        self.record.control_thread = self._control_thread = control_thread
        self._check_ready()

    def _on_imported(self, report: Report) -> None:
        self._launcher.import_ahead(report)

    def _on_shared(self, number: int, threads: int | None) -> None:
        with self._guard:
            self._is_sharing = self._share != (number, threads)
            if self._is_sharing:
                self._control.offer(("share", *self._share))

    def _on_stop_heard(self, number: int) -> None:
        self._stop_heard_for = number

    def _has_not_heard_its_stop(self) -> bool:
        step = self._step
        can_signal = self.is_ready and not platform.WITHOUT_SIGNALS
        is_stopped = step is not None and step.manager.is_cancelled
        return can_signal and is_stopped and self._stop_heard_for != self._number

    def _on_progress(self, number: int, progress: tuple[float, float | None] | None) -> None:
        with self._guard:
            if self._step and number == self._number:
                self._step.progress = progress

    def _ask_what_it_does(self, with_children: bool) -> None:
        self._control.offer(("look", self._number, with_children))

    def _on_activity(self, number: int, activity: Activity) -> None:
        if self._step and number == self._number:
            self._inquiry.hear(activity)

    def _on_announce(self, number: int, activity: Activity) -> None:
        if self._step and number == self._number:
            self._inquiry.latest = activity._replace(children=self._inquiry.latest.children)

    def _on_shield(self, number: int, shielded: bool) -> None:
        with self._guard:
            if self._step and number == self._number:
                self.record.is_shielded = shielded
                self._set_shielded(self._step, shielded)

    def _set_shielded(self, step: Step, shielded: bool) -> None:
        for each in step.lineage():
            each.set_shielded(self, shielded)

    def _on_alive(self, number: int, extra_seconds: float) -> None:
        if number == self._number and self._forced_at:
            self._hear(extra_seconds)

    def _on_stuck(self, number: int) -> None:
        if number == self._number:
            self._kill_at = min(self._kill_at, self._heard_at + _MOMENT)

    def _hear(self, extra_seconds: float) -> None:
        self._heard_at, self._cpu_when_heard = time.monotonic(), self._cpu_seconds()
        self._kill_at = self._heard_at + _MOMENT + extra_seconds

    def _is_forced(self) -> bool:
        step = self._step
        return bool(step and step.manager.level >= Level.FORCE and not self.was_forced)

    def _kill_if_stuck(self) -> None:
        with self._guard:
            now = time.monotonic()
            if not self._step or not self._is_forced() or self._step.is_shielded:
                self._forced_at = 0.0
            elif not self._forced_at:
                self._forced_at = now
                self._hear(0.0)
            elif now > self._forced_at + _FORCE_SECONDS or (
                now > self._kill_at and not self._is_starved(now)
            ):
                self.was_forced = True
                self.kill()

    def _is_starved(self, now: float) -> bool:
        """Whether it has not answered only because it has been waiting for a core."""
        if not platform.LINUX or now > self._heard_at + _STARVED_SECONDS:
            return False
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._control_thread).status() == psutil.STATUS_RUNNING:
                return True
            waiting = psutil.Process(self.pid).status() == psutil.STATUS_RUNNING
            return waiting and self._cpu_seconds() - self._cpu_when_heard < _MOMENT / 2
        return False

    def _cpu_seconds(self) -> float:
        """Of the worker's main thread, where that is known."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/schedstat") as file:
            return int(file.read().split()[0]) / 1e9
        return time.monotonic()


_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def _nothing() -> None:
    pass


def _pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
    near, far = blocking_pair()
    keep_from_children(ours.enter_context(near))
    keep_from_children(theirs.enter_context(far))
    return near, far.fileno()
