"""In the caller: one worker as the holder of values, and the exchange that runs a job in it."""

from __future__ import annotations

import collections
import dataclasses
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from nbcancel import variables
from nbcancel._util import format_bytes, list_names
from nbcancel.cancel import DeviceLost, Level, summarize
from nbcancel.devices.cells import messages
from nbcancel.devices.local.local_process import WorkerProcess
from nbcancel.devices.wire.channel import Parcel, Unreceived
from nbcancel.devices.wire.protocol import ASK, DONE, Call, Outcome
from nbcancel.steps import Job, Step

from .job_journal import IDLE, UNTRACED, Trail

_LARGE = 8 << 20
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")


class Ending(NamedTuple):
    """The arguments of ``Job.finish``."""

    result: Any = None
    error: BaseException | None = None
    got_away: bool = False


class WorkerGone(Exception):
    def __init__(self, had_job: bool) -> None:
        self.had_job = had_job


class Worker:
    """A ``Holder``. Whoever has been granted it is the only one to call ``exchange``."""

    def __init__(
        self,
        device: str,
        process: WorkerProcess,
        run_step: Callable[[Worker, str, Call], Any],
    ) -> None:
        self.device = device
        self.process = process
        self.lost: str | None = None
        self.residents: dict[int, str] = {}
        self.runtimes: tuple[str, ...] = ()
        #: The partial runs that wait in it, and how to tell each that it is lost.
        self.suspended: dict[Step, Callable[[DeviceLost], None]] = {}
        #: The setups that it has run.
        self.setups: set[object] = set()
        #: What it held when it died.
        self.losses: list[str] = []
        self.jobs_done = 0
        self.was_home = False
        #: It was ended on purpose, by a reset or for being idle.
        self.was_dismissed = False
        self._run_step = run_step
        self._posted: collections.deque[Call] = collections.deque()

    def __repr__(self) -> str:
        return f"<a worker of {self.device}>"

    def call(self, name: str, fn: Callable[..., Any], *args: Any) -> Any:
        return self._run_step(self, name, (fn, args))

    def post(self, fn: Callable[..., Any], *args: Any) -> None:
        if self.lost is None:
            self._posted.append((fn, args))

    def held(self) -> list[str]:
        """What would be lost with it."""
        names = list(dict.fromkeys(self.residents.copy().values()))
        return names + [f"the partial run {step.title}" for step in self.waiting_steps()]

    def waiting_steps(self) -> list[Step]:
        return [step for step in self.suspended.copy() if not step.done()]

    def exchange(
        self, job: Job, call: Any, threads: int | None, trail: Trail | None = None
    ) -> Ending:
        """Run the job. Raises ``WorkerGone`` if the process ends first."""
        step = job.step
        posted = [self._posted.popleft() for _ in range(len(self._posted))] if self._posted else []
        about = (
            step.id,
            step.name,
            step.device,
            step.grace_periods.grace,
            step.grace_periods.shield_limit,
        )
        each = None if job.items is None else job.position
        try:
            order = Parcel.of((call, job.raw, each, job.is_cleanup, posted, threads, about))
        except Exception as error:
            self._posted.extendleft(reversed(posted))
            return Ending(error=error)
        if posted and order.size > _LARGE:  # they free memory, which it may need to take this in
            order.buffers.clear()
            self._posted.extendleft(reversed(posted))
            self._aside(job, int, None)
            return self.exchange(job, call, threads, trail)
        del call
        return self.see_through(job, order, trail)

    def _aside(self, job: Job, fn: Callable[[], Any], trail: Trail | None) -> Ending:
        """A call of our own on the job's behalf, which is made even after a cancel."""
        own = dataclasses.replace(job, fn=fn, raw=True, items=None, is_cleanup=True)
        return self.exchange(own, (fn, ()), None, trail)

    def see_through(self, job: Job, order: Parcel | None, trail: Trail | None) -> Ending:
        """With no order, the worker is running the job already."""
        step, process = job.step, self.process  # a resume leaves this frame behind, locals and all
        step.force_advice = self._force_advice
        job.holder = self
        step.mark_started()
        try:
            with process.gate:
                process.record.is_torn = True
                process.record.job = trail.key if trail else UNTRACED
                reply = self._converse(job, order, trail)
                if trail:
                    trail.replied(process.pid, reply)
                process.record.job, process.record.is_torn = IDLE, False
        finally:
            process.end()
            if order:  # views that are left to the garbage collector can crash it
                order.buffers.clear()
        self.jobs_done += 1
        if type(reply) is Unreceived and job.fn is messages.run_cell:
            smaller = self._aside(job, messages.leave_large_values, trail)
            if smaller.result is not None:
                step.note(
                    f"the notebook has no memory left for {list_names([*smaller.result.too_large])}"
                    ". Each stays in the worker, and the notebook has a handle to it."
                )
                return smaller
        return self.decode(job, reply)

    def decode(self, job: Job, reply: Parcel) -> Ending:
        step = job.step
        try:
            outcome = Outcome(*reply.open())
            self.runtimes = outcome.runtimes
            step.progress = outcome.progress or step.progress
            if outcome.reason is not None and not step.manager.is_cancelled:
                step.request_stop(Level.CANCEL, outcome.reason)
            if outcome.failed:
                # Rebuilt frames keep the frames that called them, and so the job's arguments,
                # but a generator's frame forgets its caller.
                return Ending(error=next(variables.unpack_error(v) for v in [outcome.value]))
            value = outcome.value if job.raw else variables.unpack_result(outcome.value, self)
        except Exception as error:
            return Ending(error=error)
        return Ending(value, None, outcome.got_away)

    def _converse(self, job: Job, order: Parcel | None, trail: Trail | None) -> Parcel:
        process, jobs, had_job = self.process, self.process.jobs, order is None
        try:
            if trail:
                trail.sending()
            process.begin(job.step, order)
            if order:
                order.buffers.clear()
            while True:
                if trail:
                    process.wait_outside_gate()
                kind, parcel = jobs.receive_parcel()
                had_job = True
                if kind == DONE:
                    return parcel
                process.output.drain()
                if kind == ASK:
                    jobs.send_parcel(_answer(job, parcel))
                else:
                    job.step.note(parcel.open())
        except OSError as error:
            # These two say that it went with the order unread.
            unread = isinstance(error, BrokenPipeError | ConnectionResetError)
            raise WorkerGone(had_job or not unread) from None

    def _force_advice(self) -> str:
        held = self.held()
        cost = f" These live in the worker and would be lost: {list_names(held)}." if held else ""
        return (
            f"Press Stop again, or Force stop, to force it: if it is in native code, that ends "
            f"the {self.device} worker. Your notebook's variables stay as they were.{cost}"
        )

    def describe_death(self) -> tuple[str, str]:
        """How the process ended, and a clause that gives the likely cause."""
        code = self.process.exit_code
        if code is None:
            return "ended", ", because the process that kept it was killed"
        if code >= 0:
            return f"exited with code {code}", ""
        try:
            name = signal.Signals(-code).name
        except ValueError:
            name = f"signal {-code}"
        cause = ""
        if name == "SIGKILL":
            held = format_bytes(self.process.peak_bytes)
            cause = f", most likely because memory ran out (it held {held})"
        elif name in _CRASHES:
            cause = ", most likely by a crash in native code"
        return f"was killed by {name}", cause


def _answer(job: Job, question: Parcel) -> Parcel:
    try:
        answer = job.on_message(question.open()) if job.on_message else None
        return Parcel.of((False, answer))
    except BaseException as error:
        try:
            parcel = Parcel.of((True, error))
            parcel.open()
        except Exception:
            parcel = Parcel.of((True, RuntimeError(summarize(error))))
        return parcel
