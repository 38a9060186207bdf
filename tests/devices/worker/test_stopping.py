"""Cancel, force and shields on a worker."""

import hashlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

import nbcancel
from nbcancel.cancel import Level
from nbcancel.steps.outlet import Outlet
from tests.devices import work
from tests.devices.support import pid_in, run_script, start_script, status
from tests.harness.waiting import is_alive, wait_until, wait_until_gone


def ended(step):
    wait_until(step.done, f"the end of {step}")
    return step.state


def test_a_cancel_runs_clean_up_and_keeps_the_worker(session, tmp_path):
    def sleep():
        try:
            work.mark(tmp_path / "started")
            time.sleep(600)
        finally:
            (tmp_path / "cleaned").write_text(str(nbcancel.context().reason))

    step = session.submit(sleep, device="cpu")
    pid = pid_in(tmp_path / "started")
    step.cancel()
    with pytest.raises(nbcancel.StepCancelled):
        step.result()
    assert (tmp_path / "cleaned").read_text() == "cancelled by request"
    assert session.submit(os.getpid, device="cpu").result() == pid


def test_a_force_gets_python_out_without_a_kill(session, tmp_path):
    def swallow():
        while True:
            try:
                work.mark(tmp_path / "started")
                time.sleep(600)
            except BaseException:
                pass

    step = session.submit(swallow, device="cpu")
    pid = pid_in(tmp_path / "started")
    step.cancel(force=True)
    assert ended(step) == "cancelled"
    assert is_alive(pid)


@pytest.mark.parametrize("stuck", [work.hold_gil, work.block_in_c])
def test_native_code_outlasts_a_cancel_and_ends_with_a_force(session, tmp_path, stuck):
    handle = session.run(work.Resident, device="cpu")
    (name,) = status(session).residents
    step = session.submit(lambda _: stuck(tmp_path / "started"), handle, device="cpu")
    pid = pid_in(tmp_path / "started")
    in_native_code(pid)
    step.cancel()
    advice = wait_until(lambda: step.notes)[0]
    assert "cancel(force=True)" in advice and "variables stay" in advice and name in advice
    assert step.state == "cancelling" and is_alive(pid)
    step.request_stop(Level.FORCE, None)
    assert ended(step) == "cancelled"
    assert not psutil.pid_exists(pid)
    assert f"except {name}, which was only in the worker" in step.notes[-1]
    wait_until(lambda: status(session).state == "ready", "a replacement that nobody asked for")
    with pytest.raises(nbcancel.DeviceLost, match="ended by force"):
        session.run(next, handle, device="cpu")
    assert session.run(os.getpid, device="cpu") != pid


def test_a_thread_that_computes_on_keeps_its_step_cancelling_until_a_force(tmp_path):
    def derive():
        work.mark(tmp_path / "started")
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

    def in_a_thread():
        thread = threading.Thread(target=derive)
        thread.start()
        thread.join()

    with nbcancel.Session(grace=0.05) as session:
        for wait_for_grace in (True, False):
            step = session.submit(in_a_thread, device="cpu")
            worker = psutil.Process(pid_in(tmp_path / "started"))
            wait_until(lambda worker=worker: worker.threads()[-1].user_time > 0.03)
            if wait_for_grace:
                step.cancel()
                wait_until(lambda step=step: any("to force it" in note for note in step.notes))
                assert step.state == "cancelling"
            step.cancel(force=True)
            assert ended(step) == "cancelled" and not worker.is_running()
            (tmp_path / "started").unlink()


def in_native_code(pid):
    """Wait until a worker that has called ``mark`` has got on to its last line."""
    worker = psutil.Process(pid)
    before = worker.cpu_times().user
    wait_until(lambda: worker.cpu_times().user > before + 0.02 or worker.status() == "sleeping")


def test_a_timeout_forces_after_the_grace_and_takes_the_whole_tree(tmp_path):
    with nbcancel.Session(grace=0.05) as session:
        tree = session.run(work.start_tree, device="cpu")
        assert all(map(is_alive, tree))
        with pytest.raises(nbcancel.DeadlineExceeded):
            session.run(sum, range(10**12), device="cpu", timeout=0.3)
        assert not any(map(psutil.pid_exists, tree))
        assert session.run(abs, -1, device="cpu") == 1


def test_a_kill_leaves_none_of_the_users_shared_memory(session):
    def share():
        from multiprocessing.shared_memory import SharedMemory

        work.block = SharedMemory(create=True, size=1000)
        return work.block.name

    path = Path("/dev/shm", session.run(share, device="cpu"))
    (tracker,) = psutil.Process(status(session).pids[0]).children()
    wait_until(lambda: tracker.status() == "sleeping")
    assert path.exists()
    with pytest.raises(nbcancel.DeviceLost):
        session.run(work.die, device="cpu")
    assert not path.exists()


def test_each_process_logs_its_part_in_a_kill_and_no_value(session, tmp_path, monkeypatch):
    monkeypatch.setenv("NBCANCEL_LOG", str(tmp_path / "log"))
    step = session.submit(work.hold_gil, tmp_path / "secret", device="cpu", name="secret")
    pid = pid_in(tmp_path / "secret")
    step.request_stop(Level.FORCE, "secret")
    assert ended(step) == "cancelled"
    log = (tmp_path / "log").read_text()
    assert f"[{pid}] devices.worker.job_loop: the worker is ready" in log
    assert f"local_process: killing worker {pid}: step {step.id} is forced" in log
    assert f"worker_supervisor: killing worker {pid}" in log
    assert "secret" not in log


def test_a_kill_takes_one_worker_only(session, tmp_path):
    home = session.run(os.getpid, device="cpu")
    other = session.submit(work.gate, tmp_path / "other", tmp_path / "go", device="cpu")
    stuck = session.submit(work.hold_gil, tmp_path / "stuck", device="cpu")
    pid_in(tmp_path / "stuck")
    stuck.cancel(force=True)
    assert ended(stuck) == "cancelled"
    (tmp_path / "go").touch()
    assert other.result() == pid_in(tmp_path / "other")
    assert session.run(os.getpid, device="cpu") == home


def test_a_shield_holds_off_the_kill_until_it_is_broken(session, tmp_path):
    def save():
        with nbcancel.shield():
            work.hold_gil(tmp_path / "started")

    step = session.submit(save, device="cpu")
    pid = pid_in(tmp_path / "started")
    step.request_stop(Level.FORCE, "pressed twice")
    assert "shield" in wait_until(lambda: step.notes)[0]
    assert is_alive(pid)
    step.cancel(force=True)
    assert ended(step) == "cancelled"
    assert not is_alive(pid)


def test_a_shielded_save_is_completed_under_a_force(session, tmp_path):
    def save():
        with nbcancel.shield():
            work.gate(tmp_path / "started", tmp_path / "go")
            (tmp_path / "saved").touch()
        time.sleep(600)

    step = session.submit(save, device="cpu")
    pid = pid_in(tmp_path / "started")
    step.request_stop(Level.FORCE, "pressed twice")
    wait_until(lambda: step.notes)
    (tmp_path / "go").touch()
    assert ended(step) == "cancelled"
    assert (tmp_path / "saved").exists() and is_alive(pid)


def test_a_cancel_at_any_moment_reaches_no_later_step(session):
    for index in range(150):
        step = session.submit(time.sleep, 0.001, device="cpu")
        time.sleep(index * 0.00002)
        step.cancel()
        assert ended(step) in ("cancelled", "done")
        assert session.submit(abs, -index, device="cpu").result() == index


def test_work_that_cancels_its_own_context_is_cancelled(session):
    step = session.submit(lambda: nbcancel.context().start_cancel("enough"), device="cpu")
    with pytest.raises(nbcancel.StepCancelled, match="enough"):
        step.result()


def test_endless_output_is_held_back_and_can_be_stopped(session):
    class Counter(Outlet):
        size = 0

        def write(self, stream, text):
            self.size += len(text)

    def flood():
        while True:
            print("x" * 100_000)

    counter, began = Counter(), time.monotonic()
    step = session.submit(flood, device="cpu")
    step.outlet = counter
    wait_until(lambda: counter.size > 9e6)
    step.cancel()
    assert ended(step) == "cancelled"
    assert counter.size < 9e6 + 2.2e6 * (time.monotonic() - began)


def test_every_process_survives_sigint_but_the_users_subprocesses_do_not(session):
    pid = session.run(os.getpid, device="cpu")
    helpers = [psutil.Process(pid), *psutil.Process(pid).parents()]
    helpers = helpers[: helpers.index(psutil.Process())]
    for helper in helpers:
        helper.send_signal(signal.SIGINT)
    assert os.getpgid(pid) != os.getpgid(0)

    def interrupt_a_child():
        child = subprocess.Popen(["sleep", "600"])
        child.send_signal(signal.SIGINT)
        return os.getpid(), child.wait()

    assert session.run(interrupt_a_child, device="cpu") == (pid, -signal.SIGINT)
    assert is_alive(helpers[1].pid) and is_alive(helpers[-1].pid)


def test_close_ends_stuck_work_and_every_process(tmp_path):
    before = set(psutil.Process().children())
    with nbcancel.Session(grace=0.05) as session:
        step = session.submit(work.hold_gil, tmp_path / "started", device="cpu")
        pid = pid_in(tmp_path / "started")
    assert step.state == "cancelled" and not psutil.pid_exists(pid)
    assert set(psutil.Process().children()) <= before
    with pytest.raises(nbcancel.SessionClosed):
        session.run(int, device="cpu")


@pytest.mark.parametrize("portable", ["0", "1"])
def test_no_worker_outlives_a_killed_caller_or_is_kept_by_its_forks(tmp_path, portable):
    code = """
        import nbcancel, os
        from tests.devices import work
        session = nbcancel.Session()
        tree = session.run(work.start_tree, DAEMON, device="cpu")
        if (fork := os.fork()) == 0:
            work.wait_for("end")
            os._exit(0)
        print(*tree)
        session.run(work.hold_gil, "started", device="cpu")
        """.replace("DAEMON", str(portable == "0"))
    with start_script(tmp_path, code, NBCANCEL_PORTABLE=portable) as script:
        try:
            tree = map(int, script.stdout.readline().split())
            pid = pid_in(tmp_path / "started")
            script.kill()
            wait_until_gone(pid, *tree)
        finally:
            script.kill()
            (tmp_path / "end").touch()


def test_ctrl_c_in_a_script_cancels_and_then_forces(tmp_path):
    code = """
        import nbcancel, os
        from tests.devices import work
        session = nbcancel.Session()
        pid = session.run(os.getpid, device="cpu")
        for stuck in (work.spin, work.hold_gil):
            try:
                session.run(stuck, stuck.__name__, device="cpu")
            except KeyboardInterrupt:
                print(session.steps[-1].state, session.run(os.getpid, device="cpu") == pid)
        """
    with start_script(tmp_path, code) as script:
        try:
            pid_in(tmp_path / "spin")
            script.send_signal(signal.SIGINT)
            in_native_code(pid_in(tmp_path / "hold_gil"))
            script.send_signal(signal.SIGINT)
            while "Ctrl-C again" not in script.stderr.readline():
                assert script.poll() is None
            script.send_signal(signal.SIGINT)
            assert script.stdout.read() == "cancelled True\ncancelled False\n"
        finally:
            script.kill()


@pytest.mark.parametrize("portable", ["1", "2"])
def test_the_portable_paths_run_cancel_force_and_reset(tmp_path, portable):
    out = run_script(
        tmp_path,
        """
        import nbcancel, os, psutil, subprocess
        from tests.devices import work
        with nbcancel.Session(grace=0.3) as session:
            pid = session.run(os.getpid, device="cpu")
            child = session.run(lambda: subprocess.Popen(["sleep", "600"]).pid, device="cpu")
            for stuck in (work.spin, work.hold_gil):
                try:
                    session.run(stuck, "started", device="cpu", timeout=0.5)
                except nbcancel.DeadlineExceeded:
                    print(psutil.pid_exists(pid))
            from tests.harness.waiting import is_alive
            print(is_alive(child))
            try:
                session.run(work.segfault, device="cpu")
            except nbcancel.DeviceLost as error:
                print("SIGSEGV" in str(error))
            print(session.reset_devices().devices, session.map(abs, [-1, -2]))
        """,
        NBCANCEL_PORTABLE=portable,
    )
    assert out == "True\nFalse\nFalse\nTrue\n['cpu'] [1, 2]\n"
