"""Calls on ``cpu``: results, errors, output and bad input."""

import ctypes
import gc
import os
import socket
import subprocess
import sys
import threading
import traceback

import numpy as np
import psutil
import pytest

import nbcancel
from nbcancel.devices.worker.job_loop import caller
from nbcancel.steps.device import Job
from nbcancel.steps.step import Step
from tests.devices import work
from tests.devices.support import pid_in, run_script, status
from tests.harness.waiting import wait_until


def test_calls_share_one_other_process_that_announces_itself_once(session, capsys):
    assert status(session).state == "not started"
    pid = session.run(os.getpid, device="cpu")
    assert pid != os.getpid()
    session.run(lambda: setattr(sys, "kept", 37), device="cpu")
    assert session.run(lambda: sys.kept, device="cpu") == 37
    assert capsys.readouterr().err.count("cpu is ready") == 1
    assert (status(session).state, status(session).pids) == ("ready", (pid,))
    assert status(session).memory_bytes > 1e6


def test_an_error_keeps_its_type_cause_and_lines(session):
    def fail():
        try:
            {}["key"]
        except KeyError as error:
            raise ValueError("bad value") from error

    with pytest.raises(ValueError, match="bad value") as caught:
        session.run(fail, device="cpu")
    assert isinstance(caught.value.__cause__, KeyError)
    assert 'raise ValueError("bad value")' in "".join(traceback.format_exception(caught.value))
    with pytest.raises(SystemExit):
        session.run(sys.exit, 3, device="cpu")
    assert [step.state for step in session.steps] == ["failed", "failed"]


def test_a_coroutine_function_is_awaited(session):
    async def double(x):
        return 2 * x

    assert session.run(double, 4, device="cpu") == 8
    assert session.map(double, [1, 2, 3]) == [2, 4, 6]


def test_output_of_python_c_and_subprocesses_arrives_before_the_result(session, capsys):
    def speak():
        print("python é")
        ctypes.CDLL(None).printf(b"c\n")
        subprocess.run(["echo", "child"], check=True)
        print("last", end="")
        print("problem", file=sys.stderr)

    session.run(speak, device="cpu")
    out, err = capsys.readouterr()
    assert out == "python é\nc\nchild\nlast"
    assert err.endswith("problem\n")


def test_output_is_live_and_unbounded_while_native_code_holds_the_gil(session, capsys):
    def speak():
        ctypes.PyDLL(None).puts(b"x" * 500_000)
        print("before", end="")
        sum(range(10**12))

    step = session.submit(speak, device="cpu")
    seen = []
    wait_until(lambda: seen.append(capsys.readouterr().out) or "".join(seen).endswith("before"))
    assert len("".join(seen)) == 500_007
    step.cancel(force=True)


def test_progress_shows_while_a_step_runs(session, tmp_path):
    def count():
        for index in nbcancel.track(range(5)):
            if index == 3:
                work.wait_for(tmp_path / "go")

    step = session.submit(count, device="cpu")
    wait_until(lambda: step.progress == (3, 5))
    (tmp_path / "go").touch()
    step.result()
    assert step.progress == (5, 5)


def test_big_arrays_come_as_ordinary_private_memory(session):
    def change_in_a_fork(array):
        if os.fork() == 0:
            array[:] = -1
            os._exit(0)
        os.wait()
        array += 1
        return array

    array = np.arange(4_000_000.0)
    result = session.run(change_in_a_fork, array, device="cpu")
    assert np.array_equal(result, array + 1)
    assert result.flags.writeable and result.flags.aligned


def test_a_worker_lets_go_of_arguments_at_once(session):
    worker = psutil.Process(session.run(os.getpid, device="cpu"))
    session.run(gc.disable, device="cpu")
    array = np.ones(100_000_000, np.uint8)
    session.run(len, array, device="cpu")
    with pytest.raises(TypeError):
        session.run(int, array, device="cpu")
    session.run(int, device="cpu")
    assert worker.memory_info().rss < array.nbytes


def test_many_and_odd_buffers_need_no_descriptors(session):
    session.run(int, device="cpu")
    before = psutil.Process().num_fds()
    arrays = [np.full(300_000 if i < 20 else i % 3, i) for i in range(3000)]
    arrays += [np.asfortranarray(np.eye(700)[:, :600]), np.arange(10**6)[::2]]
    back = session.run(list, arrays, device="cpu")
    assert all(np.array_equal(a, b) for a, b in zip(arrays, back, strict=True))
    assert psutil.Process().num_fds() <= before + 4  # a fork server may be starting


def test_a_background_step_is_not_changed_by_what_happens_after_submit(session):
    array = np.zeros(2_000_000)
    step = session.submit(np.sum, array, device="cpu")
    array += 1
    assert step.result() == 0


def test_a_default_socket_timeout_does_not_apply(session, tmp_path):
    socket.setdefaulttimeout(0.001)
    try:
        assert session.run(lambda: subprocess.call(["sleep", "0.05"]), device="cpu") == 0
    finally:
        socket.setdefaulttimeout(None)


def test_a_forked_child_that_returns_does_not_answer_for_the_worker(session):
    def fork():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        sys.exit(5)

    assert session.run(fork, device="cpu") == 5
    assert session.run(abs, -1, device="cpu") == 1


def test_callers_on_many_threads_each_get_their_own_answer(session):
    answers = {}

    def call(number):
        answers[number] = [session.run(abs, -number, device="cpu") for _ in range(20)]

    threads = [threading.Thread(target=call, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == {number: [number] * 20 for number in range(8)}


def chat():
    print("one")
    caller.tell("two")
    print("three")
    try:
        caller.ask("fail")
    except KeyError:
        return caller.ask("question")


def test_a_raw_job_talks_to_its_waiting_thread_in_order_with_its_output(session, capsys):
    threads = set()

    def on_message(message):
        threads.add(threading.current_thread())
        print(message)
        return {"two": None, "question": "answer"}[message]

    step = session.open_step(Step, "chat", "cpu", None, foreground=True)
    job = Job(step, chat, (), step.conclude, True, raw=True, on_message=on_message)
    session.find_device("cpu").start(job)
    assert step.result() == "answer"
    assert capsys.readouterr().out.split() == ["one", "two", "three", "fail", "question"]
    assert threads == {threading.current_thread()}
    assert job.holder.device == "cpu"


@pytest.mark.parametrize("name", ["gpu:99", "CPU", "", None, ["cpu"]])
def test_an_unknown_device_lists_the_valid_ones(session, name):
    for use in (lambda: session.run(int, device=name), lambda: session.reset_devices(name)):
        with pytest.raises(ValueError, match=r"unknown device .*kernel, cpu") as caught:
            use()
        assert "\n" not in str(caught.value)
    assert session.steps == []


def test_what_cannot_travel_is_named_and_the_worker_stays(session):
    pid = session.run(os.getpid, device="cpu")
    with pytest.raises(Exception, match="lock") as caught:
        session.run(print, threading.Lock(), device="cpu")
    assert "argument" in str(caught.value)
    with pytest.raises(Exception, match="lock"):
        session.submit(print, threading.Lock(), device="cpu").result()
    with pytest.raises(Exception, match=r"item 40: .*lock"):
        session.map(type, [*range(40), threading.Lock(), *range(100)])
    with pytest.raises(Exception, match=r"'guard'.*lock"):
        session.partial_run(lambda guard: (yield), threading.Lock(), device="cpu").send()
    with pytest.raises(Exception, match=r"result.*lock"):
        session.run(lambda: threading.Lock(), device="cpu")
    with pytest.raises(Exception, match="division"):
        session.run(print, work.Strikes(lambda: 1 / 0), device="cpu")
    assert session.run(os.getpid, device="cpu") == pid


def test_no_process_listens_on_a_port(session, tmp_path):
    step = session.submit(work.spin, tmp_path / "started", device="cpu")
    worker = psutil.Process(pid_in(tmp_path / "started"))
    tree = psutil.Process().children(recursive=True)
    assert worker in tree
    assert worker.net_connections("inet") == worker.parent().net_connections("inet") == []
    assert all(link.status != "LISTEN" and not link.laddr for link in worker.net_connections("all"))
    step.cancel()


def test_a_script_needs_no_main_guard_and_no_close(tmp_path):
    out = run_script(
        tmp_path,
        """
        import nbcancel, sys
        print("started")
        class Point:
            def __init__(self, x): self.x = x
        def shift(point): return Point(point.x + OFFSET)
        OFFSET = 5
        session = nbcancel.Session()
        point = session.run(shift, Point(1), device="cpu")
        print(type(point) is Point, point.x, "IPython" in sys.modules)
        session.submit(sum, range(10**12), device="cpu")
        """,
    )
    assert out == "started\nTrue 6 False\n"


def test_a_forked_child_gets_workers_of_its_own(tmp_path):
    out = run_script(
        tmp_path,
        """
        import nbcancel, os
        session = nbcancel.Session()
        pid = session.run(os.getpid, device="cpu")
        if os.fork() == 0:
            print(session.run(os.getpid, device="cpu") != pid)
            session.close()
            os._exit(0)
        os.wait()
        print(session.run(os.getpid, device="cpu") == pid)
        """,
    )
    assert out == "True\nTrue\n"
