"""How ``Cancelled`` reaches work: on the main thread, on another, and without signals."""

import asyncio
import contextlib
import gc
import itertools
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import zmq

import nbcancel
from nbcancel import Cancelled, DeadlineExceeded, Session
from nbcancel._util import clock, platform
from nbcancel.cancel import deliveries
from nbcancel.cancel.delivery import interrupts
from tests.harness.waiting import PATIENCE, wait_until


@pytest.fixture(params=["main thread", "another thread", "no signals"])
def run(request, monkeypatch):
    monkeypatch.setattr(platform, "WITHOUT_SIGNALS", request.param == "no signals")

    def run(fn, timeout=None, **patience):
        with Session(**patience) as session:
            if request.param == "another thread":
                return session.submit(fn, timeout=timeout).result()
            return session.run(fn, timeout=timeout)

    return run


def spin_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def test_clean_up_runs_to_its_end(run):
    log = []

    def work():
        try:
            nbcancel.context().start_cancel()
            spin_for(PATIENCE)
        except KeyboardInterrupt as error:
            spin_for(0.2)  # a second delivery would come within this time
            with nbcancel.timeout(PATIENCE):
                log.append(type(error))
        finally:
            log.append("finally")

    with pytest.raises(nbcancel.StepCancelled):
        run(work)
    assert log == [Cancelled, "finally"]


def test_a_cancel_does_not_wait_for_the_hooks_that_are_told_of_it(run, monkeypatch):
    """A collection may hold a hook up for seconds, as when it frees a TensorFlow iterator."""
    told, seen_by_hook = threading.Event(), []

    def hook(owed):
        seen_by_hook.append(told.wait(PATIENCE))

    monkeypatch.setattr(deliveries, "on_owed", [hook])

    def work():
        try:
            go.put(nbcancel.context())
            spin_for(2 * PATIENCE)
        finally:
            told.set()

    go = queue.SimpleQueue()
    canceller = threading.Thread(target=lambda: go.get().start_cancel())
    canceller.start()
    with pytest.raises(nbcancel.StepCancelled):
        run(work)
    canceller.join()
    assert seen_by_hook and all(seen_by_hook)


def test_callbacks_run_before_the_work_is_interrupted(run):
    log = []

    def work():
        manager = nbcancel.context()
        token = manager.register_callback(lambda: log.append("callback"))
        try:
            threading.Thread(target=manager.start_cancel).start()
            spin_for(PATIENCE)
        finally:
            manager.deregister_callback(token)

    with pytest.raises(nbcancel.StepCancelled):
        run(work)
    assert log == ["callback"]


def swallows():
    while True:
        try:
            while True:
                try:
                    time.sleep(0.01)
                except BaseException:
                    continue
        except BaseException:
            pass


def converts():
    while True:
        try:
            try:
                spin_for(0.01)
            except KeyboardInterrupt as error:
                raise RuntimeError from error
        except Exception:
            pass


def retries_by_recursion():
    try:
        spin_for(PATIENCE)
    except BaseException:
        retries_by_recursion()


async def swallows_while_awaiting():
    while True:
        try:
            await asyncio.sleep(PATIENCE)
        except BaseException:
            continue


@pytest.mark.parametrize(
    "work", [swallows, converts, retries_by_recursion, swallows_while_awaiting]
)
def test_force_ends_code_that_will_not_stop(run, work):
    trace = sys.gettrace()
    with pytest.raises(DeadlineExceeded):
        run(work, timeout=0.05, grace=0.1)
    assert sys.gettrace() is trace


def test_force_releases_locks_on_its_way_out(run):
    lock = threading.Lock()

    def work():
        while True:
            with lock:
                try:
                    time.sleep(0.01)
                except BaseException:
                    continue

    with pytest.raises(DeadlineExceeded):
        run(work, timeout=0.05, grace=0.1)
    assert not lock.locked()


def test_a_shield_defers_cancel_and_force(run):
    log = []

    def work():
        with nbcancel.shield():
            wait_until(lambda: nbcancel.context().is_forced)
            spin_for(0.1)
            log.append("saved")
        log.append("went on")

    with pytest.raises(DeadlineExceeded):
        run(work, timeout=0.3, grace=0.05)
    assert log == ["saved"]


def test_a_deadline_waits_for_a_shield_only_so_long(run):
    def work():
        with nbcancel.shield():
            swallows()

    with pytest.raises(DeadlineExceeded):
        run(work, timeout=0.05, grace=0.05, shield_limit=0.2)


def test_a_cancel_never_makes_a_live_thread_look_dead(run):
    """Each print in a kernel asks that of the thread that sends the output."""
    done = threading.Event()
    bystander = threading.Thread(target=done.wait)
    bystander.start()

    def ask():
        for _ in range(30):
            with contextlib.suppress(DeadlineExceeded), nbcancel.timeout(0.001):
                while True:
                    bystander.is_alive()

    try:
        run(ask)
        assert bystander.is_alive()
    finally:
        done.set()


def test_a_first_cancel_reaches_a_loop_that_catches_a_cython_librarys_errors(run):
    """From Python 3.12, pyzmq is built for the stable ABI, where Cython drops a cancel."""
    was_forced = []

    def work():
        with zmq.Context() as sockets, sockets.socket(zmq.PULL) as silent:
            try:
                clock.call_later(0.005, nbcancel.context().start_cancel)
                while True:
                    with contextlib.suppress(zmq.Again):
                        silent.recv(zmq.NOBLOCK)
            except Cancelled:
                spin_for(0.06)  # a second delivery would come within this time
                was_forced.append(nbcancel.context().is_forced)

    for _ in range(20):
        with pytest.raises(nbcancel.StepCancelled):
            run(work, timeout=PATIENCE)
    assert was_forced == [False] * 20


def test_a_timeout_block_ends_only_itself(run):
    def work():
        with pytest.raises(DeadlineExceeded), nbcancel.timeout("20ms"), nbcancel.timeout("1h"):
            spin_for(PATIENCE)
        with nbcancel.timeout("1h"):
            return "went on"

    assert run(work) == "went on"


def test_a_timeout_block_whose_last_operation_is_native(run):
    class Slow:
        __matmul__ = staticmethod(time.sleep)

    def work():
        slow = Slow()
        with pytest.raises(DeadlineExceeded), nbcancel.timeout(0.02):
            slow @ 1
        return nbcancel.context().is_cancelled

    assert run(work) is False


_ENDLESS_MATCHES = """
import contextlib, re, signal, time, nbcancel

def match():
    re.match("(a+)+$", "a" * 99 + "b")

def after_a_callback():
    nbcancel.context().register_callback(lambda: time.sleep(0.05))
    match()

def swallowing():
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            match()

def in_a_block():
    with nbcancel.timeout(0.1):
        match()

signal.alarm(1000)
with nbcancel.Session(grace=0.2) as session:
    for fn, timeout in [(match, 0.1), (after_a_callback, 0.1), (swallowing, 0.1), (in_a_block, 0)]:
        try:
            session.run(fn, timeout=timeout)
        except nbcancel.DeadlineExceeded:
            print(fn.__name__)
    with contextlib.suppress(nbcancel.DeadlineExceeded):
        session.run(int, timeout=0.1)
time.sleep(0.2)  # the signal would be fatal now
assert signal.alarm(0) > 0
"""


def test_a_deadline_reaches_native_code_that_holds_the_gil_but_heeds_signals():
    printed = subprocess.check_output([sys.executable, "-c", _ENDLESS_MATCHES], timeout=PATIENCE)
    assert printed.split() == [b"match", b"after_a_callback", b"swallowing", b"in_a_block"]


def test_a_thread_that_waits_for_an_event_is_woken():
    with Session(grace=PATIENCE) as session:
        step = session.submit(threading.Event().wait, timeout=0.05)
        assert isinstance(step.exception(), DeadlineExceeded)
        assert step.notes == []


def test_a_timeout_block_cancels_only_its_task():
    async def limited():
        with pytest.raises(DeadlineExceeded), nbcancel.timeout(0.02):
            await asyncio.sleep(PATIENCE)
        await asyncio.sleep(0)
        return asyncio.current_task().cancelling()

    async def main():
        task = asyncio.create_task(limited())
        while not task.done():
            await asyncio.sleep(0)
        return task.result()

    assert asyncio.run(main()) == 0


def test_closing_the_session_puts_the_signal_back():
    Session().close()
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    with Session() as session, pytest.raises(DeadlineExceeded):
        session.run(time.sleep, PATIENCE, timeout=0.01)
    assert {number: signal.getsignal(number) for number in before} == before


@pytest.mark.parametrize("device", ["kernel", "cpu"])
def test_ctrl_c_in_a_script_stops_the_step(device):
    script = f"""
import time, nbcancel
def work():
    print("began", flush=True)
    while True: time.sleep(0.01)
with nbcancel.Session() as session:
    try:
        session.run(work, device={device!r})
    except KeyboardInterrupt:
        print(session.steps[0].state, session.run(abs, -1, device={device!r}))
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.stdout.readline() not in ("began\n", ""):
            pass
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "cancelled 1\n"


def test_a_cancel_waits_while_asyncio_schedules_the_tasks_next_turn(session):
    class Loop(asyncio.SelectorEventLoop):
        to_cancel = None

        def call_soon(self, *args, **options):
            manager, self.to_cancel = self.to_cancel, None
            if manager:
                manager.start_cancel()
                spin_for(0.1)
            return super().call_soon(*args, **options)

    async def limited():
        with nbcancel.timeout(PATIENCE):
            asyncio.get_running_loop().to_cancel = nbcancel.context()
            while True:
                await asyncio.sleep(0)

    with contextlib.closing(Loop()) as loop:
        task = loop.create_task(limited())
        loop.run_until_complete(asyncio.wait([task], timeout=PATIENCE))
        assert task.cancelled()


def test_no_collection_runs_while_python_lists_the_threads_frames():
    """There, on 3.11, whatever starts or ends a thread deadlocks."""
    script = """
import gc, threading
from nbcancel.cancel.delivery import interrupts
def start_a_thread(phase, info):
    if threading.current_thread() is threading.main_thread():
        threading.Thread().start()
def look(depth):
    return look(depth - 1) if depth else interrupts.top_frame(0)
gc.callbacks.append(start_a_thread)
for threshold in range(1, 20):
    gc.set_threshold(threshold)
    kept = [[look(depth)] for depth in range(50)]
gc.callbacks.clear()
assert gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE)


def wait_inside_our_code(session, *, force):
    """Each signal finds this loop in our frames, which are never interrupted."""
    ours = {"__name__": "nbcancel.example", "sleep": time.sleep}
    exec("def wait():\n    sleep(0.002)", ours)
    for turn in itertools.count():
        ours["wait"]()
        if turn == 3:
            clock.call_later(0.001, lambda: session.steps[-1].cancel(force))


def test_a_loop_that_waits_only_inside_our_code_cleans_up_untraced(session):
    tracer, told = sys.gettrace(), []

    def work():
        try:
            wait_inside_our_code(session, force=False)
        finally:
            told.append(sys.gettrace())

    with pytest.raises(nbcancel.StepCancelled):
        session.run(work)
    assert told == [tracer]
    assert sys.gettrace() is tracer


def test_a_force_ends_that_loop_although_it_swallows_the_error(session):
    tracer, swallowed = sys.gettrace(), []

    def work():
        while len(swallowed) < 3:
            try:
                wait_inside_our_code(session, force=True)
            except Cancelled:
                swallowed.append(True)

    with pytest.raises(nbcancel.StepCancelled):
        session.run(work)
    assert len(swallowed) == 1
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("call", ["session.submit(int)", "session.steps", "session.devices"])
def test_a_thread_that_spends_its_time_in_the_session_is_stopped(session, call):
    step = session.submit(exec, f"while True:\n    {call}", {"session": session})
    wait_until(step.running)
    step.cancel()
    wait_until(step.done)
    assert step.state == "cancelled"


def test_looking_at_the_stacks_keeps_no_frame_alive():
    def look():
        held = threading.Event()
        interrupts.top_frames()
        return weakref.ref(held)

    gc.collect()  # so that none is due meanwhile
    assert look()() is None
