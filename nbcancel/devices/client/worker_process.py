"""The caller's interface to one worker process, on this machine or on another."""

from __future__ import annotations

import abc
import signal
import threading
from collections.abc import Callable

from nbcancel._util import call_and_log, format_bytes
from nbcancel.devices.wire.channel import Channel
from nbcancel.devices.wire.protocol import StepProxy, do_nothing
from nbcancel.steps import Activity, Inquiry, Outlet, Step, Stream

from .job_journal import ExchangeState

_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")
# On Windows a crash is an exit code, from the first of these up.
_WINDOWS_ERRORS = 0xC0000000
_WINDOWS_CRASHES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow"}


class WorkerProcess(abc.ABC):
    """A worker from its launch until its whole tree is gone.

    The thread that has a job calls ``begin``, talks over ``jobs``, and calls ``end``. In between,
    the step's cancels go to the worker, and its control messages come to the ``_on_`` methods on
    another thread. Those about an earlier job are told apart by its number.
    """

    jobs: Channel
    is_local: bool

    def __init__(self) -> None:
        self.pid: int | None = None
        self.is_ready = self.is_gone = self.was_forced = False
        self.exit_code: int | None = None
        self.peak_bytes = 0
        self.state = ExchangeState()
        #: Held, with ``state.is_in_message`` set, while ``jobs`` may be inside a message.
        self.job_lock = threading.Lock()
        #: Between jobs it stays the last one's, for the threads that the job left running.
        self.outlet = Outlet()
        #: Called like ``watch``'s callback, for whoever waits for it to start.
        self.on_ready: Callable[[], None] | None = None
        self._on_change: Callable[[], None] = do_nothing
        self._gone = threading.Event()
        self._guard = threading.RLock()
        self._step: Step | None = None
        self._number = 0

    def watch(self, on_change: Callable[[], None]) -> None:
        """Have ``on_change`` called, on a helper thread, once it is ready and once it is gone."""
        self._on_change = on_change

    def begin(self, step: Step, is_running: bool = False) -> int:
        """Tie ``step`` to the next job, or to the one that ``is_running``. Returns its number."""
        with self._guard:
            if not is_running:
                self.state.number = self._number = self._number + 1
                self.state.is_shielded = False
            elif self.state.is_shielded:
                self._set_shielded(step, True)
            step.inquire = self._inquiry = Inquiry(self._ask_activity, is_local=self.is_local)
            self._step = step
        self.outlet = step.outlet
        step.manager.watch(self._pass_stop_on)
        return self._number

    def end(self) -> None:
        with self._guard:
            step, self._step = self._step, None
            if step and step.is_shielded_by(self):
                self._set_shielded(step, False)
        if step:
            step.inquire = None
            step.manager.unwatch(self._pass_stop_on)
        self.drain_output()

    def wait_unlocked(self) -> None:  # noqa: B027
        """Wait for the next message in a state that a snapshot can adopt, if there is one."""

    def drain_output(self) -> None:  # noqa: B027
        """Pass on what has been printed so far, unless that always arrives before a message."""

    def close(self) -> None:  # noqa: B027
        """Close its descriptors, if any. Call this when it is gone and no thread uses ``jobs``."""

    @abc.abstractmethod
    def share(self, threads: int | None) -> None:
        """Change how many threads the running job may use."""

    @abc.abstractmethod
    def start_error(self) -> str:
        """Why it did not start, if that is known."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Have it ended with all its descendants, without waiting."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Let an idle worker save its files and run its exit handlers, then see it gone."""

    def wait_until_gone(self, timeout: float = 30.0) -> bool:
        return self._gone.wait(timeout)

    def describe_death(self) -> tuple[str, str]:
        """How the process ended, and a clause that gives the likely cause."""
        code = self.exit_code
        if code is None:
            return "ended", ", because its parent process was killed"
        if _WINDOWS_ERRORS <= code < _WINDOWS_ERRORS + (1 << 24):
            name = f"{_WINDOWS_CRASHES.get(code, 'an error')} (0x{code:X})"
            return f"was ended by {name}", ", most likely by a crash in native code"
        if code >= 0:
            return f"exited with code {code}", ""
        try:
            name = signal.Signals(-code).name
        except ValueError:
            name = f"signal {-code}"
        cause = ", most likely by a crash in native code" if name in _CRASHES else ""
        if name == "SIGKILL":
            held = format_bytes(self.peak_bytes)
            cause = f", most likely because memory ran out (it held {held})"
        return f"was killed by {name}", cause

    @abc.abstractmethod
    def _send(self, *message: object) -> None:
        """Send a control message, unless the worker is gone."""

    @abc.abstractmethod
    def _enforce_stop(self, step: Step, number: int) -> None:
        """See to it, without blocking, that a force ends the job even if nothing answers."""

    def _pass_stop_on(self) -> None:
        with self._guard:
            step, number = self._step, self._number
        if step and step.manager.is_cancelled:
            reason = step.manager.reason
            self._send("stop", number, step.manager.level, None if reason is None else str(reason))
            self._enforce_stop(step, number)

    def _ask_activity(self, with_children: bool) -> None:
        self._send("look", self._number, with_children)

    def _changed(self) -> None:
        call_and_log(self._on_change)
        if on_ready := self.on_ready:
            on_ready()

    def _report_gone(self) -> None:
        self.is_gone = True
        self._changed()
        self._on_change = do_nothing
        self._gone.set()

    def _on_output(self, stream: Stream, text: str) -> None:
        call_and_log(self.outlet.write, stream, text)

    def _on_progress(self, number: int, progress: tuple[float, float | None] | None) -> None:
        with self._guard:
            if self._step and number == self._number:
                self._step.progress = progress
                if isinstance(self._step, StepProxy):
                    self._step.report_progress()

    def _on_activity(self, number: int, activity: Activity) -> None:
        if self._step and number == self._number:
            self._inquiry.hear(activity)

    def _on_shield(self, number: int, shielded: bool) -> None:
        with self._guard:
            if self._step and number == self._number:
                self.state.is_shielded = shielded
                self._set_shielded(self._step, shielded)

    def _set_shielded(self, step: Step, shielded: bool) -> None:
        for each in step.lineage():
            each.set_shielded(self, shielded)
