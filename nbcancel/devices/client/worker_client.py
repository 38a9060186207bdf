"""One worker as the holder of values, and the exchange of messages that runs a job in it."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from nbcancel import variables
from nbcancel._util import list_names
from nbcancel.cancel import DeviceLost, Level, summarize
from nbcancel.devices.cells import messages
from nbcancel.devices.wire.channel import Packet, Unreceived
from nbcancel.devices.wire.protocol import ASK, DONE, Call, JobReply, describe_step, do_nothing
from nbcancel.steps import Holder, Job, Step
from nbcancel.steps.report import lost_with

from .job_journal import IDLE, UNTRACED, JournalEntry
from .worker_process import WorkerProcess

_LARGE = 8 << 20


class Ending(NamedTuple):
    """The arguments of ``Job.finish``."""

    result: Any = None
    error: BaseException | None = None
    got_away: bool = False


class WorkerGone(Exception):
    """The process ended during an exchange. Unless it ``had_job``, the job cannot have begun."""

    def __init__(self, had_job: bool) -> None:
        self.had_job = had_job


class Worker:
    """A worker as a ``Holder``. Only the job that the pool has granted it may call ``exchange``."""

    def __init__(
        self, device: str, process: WorkerProcess, run_step: Callable[[Worker, str, Call], Any]
    ) -> None:
        self.device = device
        self.process = process
        self.lost: str | None = None
        self.residents: dict[int, str] = {}
        self.moved: dict[int | str, Holder] = {}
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
        return [*dict.fromkeys(self.residents.copy().values()), *self.partial_runs()]

    def partial_runs(self) -> list[str]:
        return [f"the partial run {step.title}" for step in self.waiting_steps()]

    def describe_variables(self, state: str = "kept") -> str:
        """What its death has done to them, and what to do about that."""
        return lost_with("in the worker", self.losses, state)

    def waiting_steps(self) -> list[Step]:
        return [step for step in self.suspended.copy() if not step.done()]

    def exchange(
        self, job: Job, call: Any, threads: int | None, entry: JournalEntry | None = None
    ) -> Ending:
        """Run the job. Raises ``WorkerGone`` if the process ends first."""
        posted = [self._posted.popleft() for _ in range(len(self._posted))] if self._posted else []
        about = describe_step(job.step)
        each = None if job.items is None else job.position
        try:
            request = Packet.encode((call, job.raw, each, job.is_cleanup, posted, threads, about))
        except Exception as error:
            self._posted.extendleft(reversed(posted))
            return Ending(error=error)
        if posted and request.size > _LARGE:  # they free memory, which it may need to take this in
            request.buffers.clear()
            self._posted.extendleft(reversed(posted))
            self._run_internal(job, do_nothing, None)
            return self.exchange(job, call, threads, entry)
        del call
        return self.run(job, request, entry)

    def _run_internal(self, job: Job, fn: Callable[[], Any], entry: JournalEntry | None) -> Ending:
        """A call of our own on the job's behalf, which is made even after a cancel."""
        own = dataclasses.replace(job, fn=fn, raw=True, items=None, is_cleanup=True)
        return self.exchange(own, (fn, ()), None, entry)

    def run(self, job: Job, request: Packet | None, entry: JournalEntry | None) -> Ending:
        """Send the request, unless the worker is running the job already, and await the reply."""
        step, process = job.step, self.process  # a rollback strands this frame, locals and all
        step.force_advice = self._force_advice
        job.holder = self
        step.mark_started()
        try:
            with process.job_lock:
                process.state.is_in_message = True
                process.state.job = entry.key if entry else UNTRACED
                reply = self._exchange_messages(job, request, entry)
                if entry:
                    entry.replied(process.pid, reply)
                process.state.job, process.state.is_in_message = IDLE, False
        finally:
            process.end()
            if request:  # views that are left to the garbage collector can crash it
                request.buffers.clear()
        self.jobs_done += 1
        if type(reply) is Unreceived and job.fn is messages.run_cell:
            smaller = self._run_internal(job, messages.leave_large_values, entry)
            if smaller.result is not None:
                step.note(
                    f"the notebook has no memory left for {list_names([*smaller.result.too_large])}"
                    ". Each stays in the worker, where later %%step cells can use it."
                )
                return smaller
        return self.decode(job, reply)

    def decode(self, job: Job, reply: Packet) -> Ending:
        step = job.step
        try:
            outcome = JobReply(*reply.decode())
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

    def _exchange_messages(
        self, job: Job, request: Packet | None, entry: JournalEntry | None
    ) -> Packet:
        process, jobs, had_job = self.process, self.process.jobs, request is None
        is_sent = had_job
        try:
            if entry:
                entry.note_sending()
            number = process.begin(job.step, is_running=had_job)
            if request:
                jobs.send_packet(request, number)
                request.buffers.clear()
                is_sent = True
            while True:
                if entry:
                    process.wait_unlocked()
                kind, packet = jobs.receive_packet()
                had_job = True
                if kind == DONE:
                    return packet
                process.drain_output()
                if kind == ASK:
                    jobs.send_packet(_answer(job, packet))
                else:
                    job.step.note(packet.decode())
        except OSError as error:
            # These two say that it went with the request unread. Windows resets for any death.
            unread = isinstance(error, BrokenPipeError | ConnectionResetError)
            unread = not is_sent if sys.platform == "win32" else unread
            raise WorkerGone(had_job or not unread) from None

    def _force_advice(self) -> str:
        held = self.held()
        but = f", except {list_names(held)}, which only the worker has" if held else ""
        return (
            f"Your variables stay{but}. If it is stuck in native code, that ends the "
            f"{self.device} worker."
        )


def _answer(job: Job, question: Packet) -> Packet:
    try:
        answer = job.on_message(question.decode()) if job.on_message else None
        return Packet.encode((False, answer))
    except BaseException as error:
        try:
            packet = Packet.encode((True, error))
            packet.decode()
        except Exception:
            packet = Packet.encode((True, RuntimeError(summarize(error))))
        return packet
