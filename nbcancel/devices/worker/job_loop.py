"""The worker process, whose main thread reads jobs from a socket and runs them.

    caller <--- jobs ----> main thread
           <-- control --> control thread
           <--- pipes ---- stdout and stderr

Jobs run on the main thread because only that can be interrupted by a signal. The worker knows
nothing of who started it or where its caller is, so the same code serves under a Dask worker.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import os
import socket
import sys
import threading
from typing import Any, NoReturn

from nbcancel import variables
from nbcancel._util import call_and_log, debug, describe_error, suppress_and_log
from nbcancel.adapters import cuda, registry
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import CancellationManager, describe_reason
from nbcancel.devices.wire import protocol
from nbcancel.devices.wire.channel import Channel, JobChannel, Packet, SocketChannel
from nbcancel.devices.wire.protocol import Endpoints, JobReply, JobRequest, StepProxy, do_nothing
from nbcancel.steps import Job, run_here
from nbcancel.variables import randomness, tracker

from .control import Control


class Caller:
    """The process that started the running job, whose ``on_message`` any thread may reach."""

    def __init__(self) -> None:
        #: Held for each question and its answer, and to end a job.
        self.lock = threading.RLock()
        #: Set while a job runs.
        self.channel: Channel | None = None

    def ask(self, message: object) -> Any:
        """Return what ``on_message`` returns, or raise what it raises."""
        with self.lock:
            if self.channel is None:
                raise RuntimeError("the work has ended, so its caller cannot be asked")
            self.channel.send(message, protocol.ASK)
            failed, answer = self.channel.receive()
        if failed:
            raise answer
        return answer

    def tell(self, message: object) -> None:
        """Pass a message on, in order with the output. Between jobs there is nobody to tell."""
        with self.lock:
            if self.channel is not None:
                self.ask(message)  # waiting keeps later output behind it, and memory bounded


caller = Caller()


def main(*descriptors: int) -> None:
    prepare()
    serve(Endpoints(*descriptors))


def prepare() -> None:
    """The part of a worker's start that its forks can share."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    registry.acquire()
    tracker.start()


def serve(ends: Endpoints) -> NoReturn:
    """Run jobs until the caller hangs up."""
    for pipe, standard in ((ends.stdout, 1), (ends.stderr, 2)):
        os.dup2(pipe, standard)
        os.close(pipe)
    _reseed()
    jobs = JobChannel(_connect(ends.jobs))
    jobs.no_room = (
        "the worker has no memory left for the {} that the work needs. "
        "Your variables are unchanged, and the worker keeps its values"
    )
    variables.worker_module()
    control = Control(SocketChannel(_connect(ends.control)))
    me = os.getpid()
    debug("the worker is ready")
    while True:
        job = _JobRun(jobs, control, me)  # made while the caller is busy with the last reply
        try:
            number, packet = jobs.receive_packet()
        except OSError:
            debug("the caller has hung up")
            _exit()
        job.run(number, packet)
        was_stopped = job.was_stopped
        del packet, job
        control.tell_imports()
        if was_stopped:  # the next job may need the memory, and a model is full of cycles
            gc.collect()


class _JobRun:
    """One job, from its request to its reply."""

    def __init__(self, jobs: Channel, control: Control, pid: int) -> None:
        self._jobs = jobs
        self._control = control
        self._step = StepProxy(CancellationManager(), control.channel.offer)
        self._send_note = functools.partial(jobs.offer, tag=protocol.NOTE)
        self._pid = pid
        self._ending: tuple[Any, BaseException | None, bool] = (None, None, False)

    @property
    def was_stopped(self) -> bool:
        return self._step.manager.is_cancelled

    def run(self, number: int, packet: Packet) -> None:
        step, raw = self._step, True
        try:
            request = JobRequest(*packet.decode())
            raw = request.raw
            for posted, arguments in request.posted:
                call_and_log(posted, *arguments)
            step.represent(request.step, number)
            self._control.begin(step, request.threads)
            caller.channel, step.send_note = self._jobs, self._send_note
            if request.is_cleanup or not step.manager.is_cancelled:
                call = request.call
                fn, args, seeds = (call[0], call[1], None) if raw else variables.unpack_call(call)
                job = Job(step, fn, args, self._finish, True, is_cleanup=request.is_cleanup)
                if request.each and seeds:
                    job.items = randomness.SeededItems(args, seeds, *request.each)
                elif seeds:
                    seeds.apply()
                if seeds:
                    randomness.independence.lose()
                elif not raw:
                    randomness.independence.ensure()
                self._control.is_unpacked = True
                run_here(job, may_leave_behind=False)
                job.fn, job.args, job.items = do_nothing, (), None  # a cycle may outlast the job
        except BaseException as error:
            self._ending = None, error, False
        if os.getpid() != self._pid:  # the work forked, and its child came back here
            _flush()
            os._exit(_exit_code(self._ending[1]))
        if step.manager.is_cancelled:
            self._control.wait_for_native_work()
        reply = self._reply(raw)
        self._ending = None, None, False
        _flush()
        with caller.lock, contextlib.suppress(OSError):
            caller.channel = step.send_note = self._control.step = None
            self._jobs.send_packet(reply, protocol.DONE)

    def _finish(
        self, result: Any = None, error: BaseException | None = None, *, got_away: bool = False
    ) -> None:
        self._ending = result, error, got_away

    def _reply(self, raw: bool) -> Packet:
        result, error, got_away = self._ending
        step, progress = self._step, self._step.progress
        reason = describe_reason(step.manager) if step.manager.is_cancelled else None

        def packet(failed: bool, value: Any) -> Packet:
            runtimes = tuple(live_runtimes(is_for_display=True))
            reply = JobReply(failed, value, got_away, progress, reason, runtimes)
            return Packet.encode(tuple(reply))

        if error is None:
            try:
                return packet(False, result if raw else variables.pack_result(result))
            except BaseException as problem:
                error = problem
        return packet(True, variables.pack_error(with_cuda_advice(error)))


def with_cuda_advice(error: BaseException) -> BaseException:
    """The error, with a note that points to the reset if CUDA is ruined in this worker."""
    with suppress_and_log():
        if name := cuda.sticky_error():
            note = (
                f"nbcancel: CUDA cannot go on in this worker ({name}). Press Reset devices, or run "
                "%reset_devices or session.reset_devices(): values on its GPU are then lost."
            )
            if note not in getattr(error, "__notes__", ()):  # a library may raise the same again
                error.add_note(note)
    return error


def _connect(descriptor: int) -> socket.socket:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    return connection


def _reseed() -> None:
    """Part from the fork server's random state, for cells: they do not ask for independence."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # a `with` is slow, and this is on the path of every call
            stream.flush()
        except Exception as error:
            debug("ignored %s", describe_error(error))


def _exit_code(error: BaseException | None) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return int(error is not None)


def _exit() -> NoReturn:
    """Save what an interpreter's exit would save, without the seconds that it can take."""
    call_and_log(getattr(atexit, "_run_exitfuncs", do_nothing))
    for item in gc.get_objects():
        with suppress_and_log():
            if issubclass(type(item), io.IOBase):
                item.flush()
    os._exit(0)
