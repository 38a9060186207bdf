"""Ownership in scripts: deadlines, Ctrl-C, nested and background steps."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import nbcancel
from tests.harness.waiting import wait_until


def start_spinner(stop=None):
    def spin():
        while not (stop and stop.is_set()):
            time.sleep(0.002)

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    return thread


def test_a_background_step_that_only_starts_threads_can_be_cancelled(session):
    started = threading.Event()

    def start_threads():
        while True:
            threading.Thread(target=started.set).start()

    step = session.submit(start_threads)
    started.wait()
    step.cancel()
    wait_until(step.cancelled)


def test_a_deadline_ends_its_own_blocks_work_and_no_other(session):
    def work():
        outer = start_spinner(stop)
        with pytest.raises(nbcancel.DeadlineExceeded), nbcancel.timeout(0.05):
            with nbcancel.shield():
                inner, child = start_spinner(), subprocess.Popen(["sleep", "600"])
            time.sleep(600)
        assert not inner.is_alive() and child.poll() == -signal.SIGINT
        return outer

    stop = threading.Event()
    assert session.run(work).is_alive()
    stop.set()


def test_a_deadline_on_waiting_for_an_earlier_process_ends_only_the_wait(session):
    earlier = session.run(subprocess.Popen, ["sleep", "600"])
    with pytest.raises(nbcancel.DeadlineExceeded):
        session.run(lambda: earlier.wait(), timeout=0.1)
    assert earlier.poll() is None
    earlier.kill()
    earlier.wait()


def test_a_nested_steps_work_passes_to_its_caller_and_a_background_steps_does_not(session):
    stop, threads = threading.Event(), []

    def work():
        threads.append(session.run(start_spinner))
        threads.append(session.submit(start_spinner, stop).result())
        nbcancel.context().start_cancel()
        time.sleep(600)

    with pytest.raises(nbcancel.StepCancelled):
        session.run(work)
    assert [thread.is_alive() for thread in threads] == [False, True]
    stop.set()


def test_a_partial_run_owns_its_threads_between_stages(session):
    def stages():
        yield start_spinner()

    staged = session.partial_run(stages)
    thread = staged.send(None)
    staged.cancel()
    wait_until(lambda: staged.done() and not thread.is_alive())


def test_a_background_step_that_waits_for_a_child_is_woken(session):
    children = []

    def work():
        children.append(subprocess.Popen(["sleep", "600"]))
        children[0].wait()

    step = session.submit(work)
    wait_until(lambda: children)
    step.cancel()
    with pytest.raises(nbcancel.StepCancelled):
        step.result()
    assert children[0].poll() == -signal.SIGINT


def test_an_owned_thread_sees_its_step(session):
    seen = []

    def work():
        thread = threading.Thread(target=lambda: seen.append(nbcancel.context()))
        thread.start()
        thread.join()
        return nbcancel.context()

    assert [session.run(work)] == seen


def test_ctrl_c_ends_the_steps_threads(session):
    threads = []

    def work():
        threads.append(start_spinner())
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        session.run(work)
    assert not threads[0].is_alive()


def test_a_real_timeout_in_a_script_on_the_portable_paths():
    script = """
        import nbcancel, subprocess, threading
        from concurrent.futures import ProcessPoolExecutor
        def spin():
            while True:
                pass
        def work():
            global task, child, thread
            with nbcancel.shield():
                task = pool.submit(sum, range(10**13))
                child = subprocess.Popen("trap '' INT; sleep 600; :", shell=True)
                (thread := threading.Thread(target=spin)).start()
            spin()
        with nbcancel.Session(grace=0.2) as session, ProcessPoolExecutor(1) as pool:
            try:
                session.run(work, timeout=0.5)
            except nbcancel.DeadlineExceeded:
                assert not thread.is_alive() and child.wait() < 0
                assert task.cancelled() or isinstance(task.exception(), nbcancel.StepCancelled)
                print(pool.submit(abs, -7).result())
    """
    for portable in "12":
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env={**os.environ, "NBCANCEL_PORTABLE": portable},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.stdout == "7\n", done.stderr


def test_a_block_and_a_cancelable_function_own_their_work_without_a_session():
    stock, manager, threads = threading.Thread.start, nbcancel.CancellationManager(), []

    def work(manager):
        threads.append(start_spinner())
        manager.start_cancel()
        time.sleep(600)

    with pytest.raises(nbcancel.Cancelled), nbcancel.timeout(600) as block:
        work(block)
    assert threading.Thread.start is stock
    with pytest.raises(nbcancel.Cancelled):
        manager.get_cancelable_function(work)(manager)
    assert [thread.is_alive() for thread in threads] == [False, False]

    def is_released():  # by whichever thread lets go of the function last
        gc.collect()
        return threading.Thread.start is stock

    wait_until(is_released, "the hooks to go with the function")
