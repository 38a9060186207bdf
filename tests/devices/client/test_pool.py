"""Home and spare workers: background steps, ``map``, partial runs and setups."""

import os
import random
import time

import numpy as np
import pytest

import nbcancel
from nbcancel.devices.client import pool
from nbcancel.devices.resources import usable_cores
from nbcancel.steps.device import Job
from tests.devices import work
from tests.devices.support import pid_in, start_script, status
from tests.harness.waiting import is_alive, wait_until, wait_until_gone


@pytest.fixture(autouse=True)
def few_cores(monkeypatch):
    """Two at most, so that a big machine does not start a worker for each."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:2])
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    yield
    os.sched_setaffinity(0, before)


def test_background_steps_queue_and_never_block_the_foreground(session, tmp_path):
    steps = [
        session.submit(work.gate, tmp_path / str(n), tmp_path / "go", device="cpu")
        for n in range(40)
    ]
    spares = {pid_in(tmp_path / "0"), pid_in(tmp_path / "1")}
    assert [step.state for step in steps] == ["running"] * 2 + ["pending"] * 38
    assert session.run(os.getpid, device="cpu") not in spares
    assert session.map(abs, [-1, -2]) == [1, 2]
    steps[5].cancel()
    wait_until(steps.pop(5).cancelled)
    (tmp_path / "go").touch()
    assert spares <= {step.result() for step in steps}
    assert not (tmp_path / "5").exists()


def test_a_step_goes_to_the_worker_that_holds_its_values(session, tmp_path):
    home = session.run(os.getpid, device="cpu")
    pid, handle = session.submit(lambda: (os.getpid(), work.Resident()), device="cpu").result()
    assert pid != home
    assert session.run(lambda g: (os.getpid(), next(g)), handle, device="cpu") == (pid, 0)
    assert session.submit(os.getpid, device="cpu").result() != pid
    assert session.map(next, [handle] * 3) != [1, 1, 1]


def test_a_busy_home_blocks_only_steps_that_need_its_values(session, tmp_path):
    handle = session.run(work.Resident, device="cpu")
    busy = session.submit(
        lambda _: work.gate(tmp_path / "a", tmp_path / "go"), handle, device="cpu"
    )
    home = pid_in(tmp_path / "a")
    assert session.run(os.getpid, device="cpu") != home
    with pytest.raises(nbcancel.DeadlineExceeded):
        session.run(next, handle, device="cpu", timeout=0.05)
    (tmp_path / "go").touch()
    assert session.run(next, handle, device="cpu") == 0
    assert busy.result() == home


def test_idle_spares_end_unless_they_hold_values(session, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.05)
    session.run(int, device="cpu")
    handle = session.submit(work.Resident, device="cpu").result()
    wait_until_gone(session.submit(os.getpid, device="cpu").result())
    assert session.run(next, handle, device="cpu") == 0


def test_map_keeps_order_and_shows_progress(session):
    assert session.map(lambda x: x * x, range(5000)) == [x * x for x in range(5000)]
    assert session.steps[-1].progress == (5000, 5000)
    assert session.map(abs, []) == []
    assert [step.state for step in session.steps] == ["done", "done"]


def test_map_uses_every_core_with_one_blas_thread_each(session, tmp_path):
    cores = usable_cores()

    def meet(index):
        work.mark(tmp_path / str(index))
        for other in range(cores):
            work.wait_for(tmp_path / str(other))
        return os.getpid(), work.blas_threads()

    pids, threads = zip(*session.map(meet, range(cores)), strict=True)
    assert len(set(pids)) == cores and set(threads) == {1}
    assert session.run(work.blas_threads, device="cpu") == cores


def test_a_background_step_has_all_cores_until_another_comes(session, tmp_path):
    def watch():
        alone = work.blas_threads()
        work.mark(tmp_path / "started")
        while work.blas_threads() > 1:
            time.sleep(0.005)
        return alone

    first = session.submit(watch, device="cpu")
    pid_in(tmp_path / "started")
    session.submit(work.spin, tmp_path / "second", device="cpu")
    assert first.result(60) == usable_cores()


def test_a_step_that_holds_its_gil_does_not_clog_the_device(session, tmp_path):
    stuck = session.submit(work.hold_gil, tmp_path / "started", device="cpu")
    pid_in(tmp_path / "started")
    for number in range(2000):  # each changes the stuck step's share of the cores twice
        assert session.submit(abs, number, device="cpu").result() == number
    stuck.cancel(force=True)
    wait_until(stuck.cancelled)


def test_a_map_reseeds_a_generator_that_only_its_workers_have_imported(tmp_path):
    script = """
import sys, nbcancel
def seed(_):
    import numpy
    numpy.random.seed(0)
def draw(_):
    import numpy
    return numpy.random.rand()
with nbcancel.Session() as session:
    draws = []
    for _ in range(2):
        session.map(seed, range(20))
        draws += session.map(draw, range(20))
print(len(set(draws)), "numpy.random" in sys.modules)
"""
    with start_script(tmp_path, script) as process:
        assert process.communicate()[0] == "40 False\n"


def test_no_two_tasks_draw_the_same_numbers(session):
    def draw(_=None):
        return random.random(), np.random.rand()

    draws = []
    for _ in range(2):
        session.map(lambda _: (random.seed(0), np.random.seed(0)), range(20))
        draws += session.map(draw, range(20))
        draws += [step.result() for step in [session.submit(draw, device="cpu") for _ in range(4)]]
    assert len({number for pair in draws for number in pair}) == 2 * len(draws)


def test_the_first_error_ends_a_map_and_its_stuck_items(tmp_path):
    def item(index):
        if index == 0:
            if usable_cores() > 1:
                work.wait_for(tmp_path / "1")
            raise KeyError("first")
        work.hold_gil(tmp_path / str(index))

    with nbcancel.Session(grace=0.05) as session:
        with pytest.raises(KeyError, match="first"):
            session.map(item, range(100))
        assert session.steps[-1].state == "failed"
        assert not (tmp_path / "2").exists()
        assert not any(is_alive(pid_in(path)) for path in tmp_path.iterdir())


def test_a_map_can_time_out_or_crash_and_then_run_again(session):
    with pytest.raises(nbcancel.DeadlineExceeded):
        session.map(time.sleep, [600] * 10, timeout=0.5)
    with pytest.raises(nbcancel.DeviceLost, match="SIGSEGV"):
        session.map(work.segfault, range(10))
    assert session.map(abs, [-1, -2]) == [1, 2]


def test_a_cgroup_quota_limits_the_cores(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1


def stages(folder):
    try:
        total = yield os.getpid()
        total += yield total
        return total
    finally:
        work.mark(folder / "cleaned")


def test_a_partial_run_waits_in_the_home_worker(session, tmp_path):
    staged = session.partial_run(stages, tmp_path, device="cpu")
    assert staged.send() == session.run(os.getpid, device="cpu")
    assert staged.send(3) == 3
    with pytest.raises(StopIteration):
        staged.send(4)
    assert staged.result() == 7


def test_a_cancelled_partial_run_cleans_up_and_leaves_others(session, tmp_path):
    one, other = (session.partial_run(stages, tmp_path, device="cpu") for _ in range(2))
    pid, _ = one.send(), other.send()
    one.cancel()
    wait_until(one.cancelled)
    assert pid_in(tmp_path / "cleaned") == pid
    assert other.send(5) == 5


def test_a_partial_run_is_lost_with_its_worker(session, tmp_path):
    staged = session.partial_run(stages, tmp_path, device="cpu")
    staged.send()
    with pytest.raises(nbcancel.DeviceLost, match=r"except the partial run step 1"):
        session.run(work.segfault, device="cpu")
    with pytest.raises(nbcancel.DeviceLost, match="SIGSEGV"):
        staged.result()
    assert staged.state == "lost"


def setup_that_runs(fn, *args):
    return lambda step, is_home: Job(step, fn, args, step.conclude, True)


def test_setups_run_once_in_order_on_each_worker(session, tmp_path):
    def log(text):
        with open(tmp_path / str(os.getpid()), "a") as file:
            file.write(text)

    def read():
        return (tmp_path / str(os.getpid())).read_text()

    device = session.find_device("cpu")
    for key, text in [("first", "old"), ("second", "b"), ("first", "a")]:
        device.add_setup(key, setup_that_runs(log, text))
    assert session.run(read, device="cpu") == session.run(read, device="cpu") == "ab"
    assert session.submit(read, device="cpu").result() == "ab"
    with pytest.raises(nbcancel.DeviceLost):
        session.run(work.die, device="cpu")
    assert session.run(read, device="cpu") == "ab"
    session.reset_devices()
    assert (tmp_path / str(status(session).pids[0])).read_text() == "ab"


def test_a_broken_setup_is_told_and_leaves_the_device_usable(session, capsys):
    device = session.find_device("cpu")
    device.add_setup("fails", setup_that_runs(int, "x"))
    device.add_setup("crashes", setup_that_runs(work.segfault))
    with pytest.raises(nbcancel.DeviceLost, match="SIGSEGV"):
        session.run(int, device="cpu")
    assert session.run(abs, -1, device="cpu") == 1
    err = capsys.readouterr().err
    assert "setup cell failed" in err and "ValueError" in err and "not be run again" in err
