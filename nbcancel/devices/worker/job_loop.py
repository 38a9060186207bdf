"""The worker process: its main thread reads jobs from a socket and runs them.

It knows nothing of who started it or where its caller is, only its descriptors.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import signal
import socket
import sys
from typing import Any, NoReturn

from nbcancel import variables
from nbcancel._util import call_and_log, suppress_and_log
from nbcancel.adapters import registry
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import describe_reason
from nbcancel.devices.wire.channel import Channel, JobChannel, Parcel
from nbcancel.devices.wire.protocol import DONE, Ends, Order, Outcome
from nbcancel.steps import Job, run_here
from nbcancel.variables import randomness, tracker

from . import caller
from .control import Control, StandIn


def prepare() -> None:
    """The part of a worker's start that its forks can share."""
    import threadpoolctl  # noqa: F401 - spare workers need it at once

    for name in ("pack_result", "unpack_call"):
        getattr(variables, name)  # in case the package loads its parts lazily
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    registry.acquire()
    tracker.start()


def serve(ends: Ends) -> NoReturn:
    """Run jobs until the caller hangs up."""
    for pipe, standard in ((ends.stdout, 1), (ends.stderr, 2)):
        os.dup2(pipe, standard)
        os.close(pipe)
    _ignore_interrupts()
    _reseed()
    jobs = JobChannel(_connect(ends.jobs))
    jobs.no_room = (
        "the worker has no memory left for the {} that the step needs. "
        "Your variables are unchanged, and the worker keeps its values"
    )
    variables.worker_module()
    control = Control(Channel(_connect(ends.control)))
    me = os.getpid()
    while True:
        turn = _Turn(jobs, control, me)  # made while the caller is busy with the last outcome
        try:
            number, parcel = jobs.receive_parcel()
        except OSError:
            _exit()
        turn.run(number, parcel)
        del parcel, turn
        control.tell_imports()


class _Turn:
    """One job, from its order to its outcome."""

    def __init__(self, jobs: Channel, control: Control, pid: int) -> None:
        self._jobs = jobs
        self._control = control
        self._step = StandIn(jobs, control)
        self._pid = pid
        self._ending: tuple[Any, BaseException | None, bool] = (None, None, False)

    def run(self, number: int, parcel: Parcel) -> None:
        step, raw = self._step, True
        try:
            order = Order(*parcel.open())
            raw = order.raw
            for fn, args in order.posted:
                call_and_log(fn, *args)
            step.stand_in(number, order.step)
            self._control.begin(step, order.threads)
            caller.channel = self._jobs
            if order.is_cleanup or not step.manager.is_cancelled:
                fn, args, seeds = _unpack(order)
                job = Job(step, fn, args, self._finish, True, is_cleanup=order.is_cleanup)
                if order.each and seeds:
                    job.items = randomness.SeededItems(args, seeds, *order.each)
                elif seeds:
                    seeds.sow()
                if seeds:
                    randomness.independence.lose()
                elif not raw:
                    randomness.independence.ensure()
                step.is_unpacked = True
                run_here(job, may_leave_behind=False)
                job.fn, job.args, job.items = str, (), None  # a cycle may outlast the job
        except BaseException as error:
            self._ending = None, error, False
        if os.getpid() != self._pid:  # the work forked, and its child came back here
            _flush()
            os._exit(_exit_code(self._ending[1]))
        if step.manager.is_cancelled:
            self._control.wait_for_leftovers()
        reply = self._reply(raw)
        self._ending = None, None, False
        _flush()
        with caller.turn, contextlib.suppress(OSError):
            caller.channel = None
            self._control.end()
            self._jobs.send_parcel(reply, DONE)

    def _finish(
        self, result: Any = None, error: BaseException | None = None, *, got_away: bool = False
    ) -> None:
        self._ending = result, error, got_away

    def _reply(self, raw: bool) -> Parcel:
        result, error, got_away = self._ending
        step, progress = self._step, self._step.progress
        reason = describe_reason(step.manager) if step.manager.is_cancelled else None

        def parcel(failed: bool, value: Any) -> Parcel:
            runtimes = tuple(live_runtimes())
            return Parcel.of(tuple(Outcome(failed, value, got_away, progress, reason, runtimes)))

        if error is None:
            try:
                return parcel(False, result if raw else variables.pack_result(result))
            except BaseException as problem:
                error = problem
        return parcel(True, variables.pack_error(error))


def _unpack(order: Order) -> tuple[Any, Any, randomness.Seeds | None]:
    return (order.call[0], order.call[1], None) if order.raw else variables.unpack_call(order.call)


def _connect(descriptor: int) -> socket.socket:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    return connection


def _ignore_interrupts() -> None:
    """Some front ends signal every descendant. SIG_IGN would be inherited by subprocesses."""

    def ignore(*_: object) -> None:
        pass

    def restore() -> None:
        if signal.getsignal(signal.SIGINT) is ignore:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, ignore)
    if sys.platform != "win32":
        signal.siginterrupt(signal.SIGINT, False)
        os.register_at_fork(after_in_child=restore)


def _reseed() -> None:
    """Forks of one template would otherwise all draw the same numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - suppress() is slow, and this is on the path of every call
            stream.flush()
        except Exception:
            pass


def _exit_code(error: BaseException | None) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return int(error is not None)


def _exit() -> NoReturn:
    """Save what an interpreter's exit would save, without the seconds that it can take."""
    with contextlib.suppress(BaseException):
        getattr(atexit, "_run_exitfuncs", lambda: None)()
    for item in gc.get_objects():
        with suppress_and_log():
            if issubclass(type(item), io.IOBase):
                item.flush()
    os._exit(0)
