"""Kinds of death, crossed with the points where they strike."""

import os
import signal
import sys

import numpy as np
import psutil
import pytest

import nbcancel
from tests.devices import work
from tests.devices.support import pid_in, status
from tests.harness.waiting import wait_until, wait_until_gone

DEATHS = {
    "SIGSEGV": work.segfault,
    "SIGKILL": work.die,
    "exited with code 7": lambda: os._exit(7),
}


def strike_while_packing(death):
    class Fatal:
        def __reduce__(self):
            death()

    return Fatal()


@pytest.mark.parametrize("cause", DEATHS)
def test_a_death_at_any_point_is_named_and_the_next_step_works(session, cause):
    death = DEATHS[cause]
    for call in [(print, work.Strikes(death)), (death,), (strike_while_packing, death)]:
        pid = session.run(os.getpid, device="cpu")
        with pytest.raises(nbcancel.DeviceLost, match=cause):
            session.run(*call, device="cpu")
        assert session.steps[-1].state == "lost"
        assert not psutil.pid_exists(pid)
    assert session.run(abs, -1, device="cpu") == 1


def test_the_error_says_what_happened_and_what_was_lost(session, capsys):
    def train():
        ballast = np.ones(300_000_000, np.uint8)
        os.write(2, b"last words\n")
        work.die(ballast)

    handle = session.run(work.Resident, device="cpu")
    (name,) = status(session).residents
    with pytest.raises(nbcancel.DeviceLost) as caught:
        session.run(train, device="cpu")
    text = str(caught.value)
    assert text.startswith('the cpu worker was killed by SIGKILL while running step 2 ("train"), ')
    assert "most likely because memory ran out (it held 3" in text
    assert text.endswith(
        f"Your variables are as they were before it, except {name}, which was only in the worker. "
        "Run the cell that made it again. A new worker takes its place."
    )
    assert "last words" in capsys.readouterr().err
    with pytest.raises(nbcancel.DeviceLost, match="SIGKILL"):
        handle.fetch()


def test_a_death_while_idle_is_told_and_costs_the_next_step_nothing(session):
    for _ in range(5):
        pid = session.run(os.getpid, device="cpu")
        os.kill(pid, signal.SIGKILL)
        wait_until_gone(pid)
        assert session.run(os.getpid, device="cpu") != pid
        (note,) = session.steps[-1].notes
        assert "SIGKILL while idle" in note


def test_a_death_while_receiving_runs_the_step_on_a_fresh_worker(session, tmp_path):
    pid = session.submit(os.getpid, device="cpu").result()
    os.kill(pid, signal.SIGSTOP)
    step = session.submit(np.sum, np.ones(10_000_000), device="cpu")
    wait_until(step.running)
    os.kill(pid, signal.SIGKILL)
    assert step.result() == 10_000_000


def test_a_frozen_worker_can_be_forced_in_the_middle_of_a_transfer(session):
    pid = session.submit(os.getpid, device="cpu").result()
    os.kill(pid, signal.SIGSTOP)
    step = session.submit(np.sum, np.ones(10_000_000), device="cpu")
    wait_until(step.running)
    step.cancel(force=True)
    wait_until(step.done)
    assert step.state == "cancelled" and not psutil.pid_exists(pid)


def test_a_worker_that_cannot_start_says_why(session, monkeypatch, tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('this one is broken')")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        with pytest.raises(nbcancel.DeviceLost, match=r"could not start.*this one is broken"):
            session.run(int, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "missing"))
        with pytest.raises(nbcancel.DeviceLost, match=r"could not start.*missing"):
            session.run(int, device="cpu")
    assert session.run(abs, -1, device="cpu") == 1


def test_a_step_that_waits_for_a_slow_start_can_be_cancelled(session, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(nbcancel.DeadlineExceeded):
        session.run(int, device="cpu", timeout=0.05)
    assert status(session).state == "starting"
    (tmp_path / "go").touch()
    assert session.run(abs, -1, device="cpu") == 1


def test_the_death_of_a_helper_process_is_survived(session, tmp_path):
    step = session.submit(work.hold_gil, tmp_path / "started", device="cpu")
    worker = psutil.Process(pid_in(tmp_path / "started"))
    worker.parent().kill()
    with pytest.raises(nbcancel.DeviceLost, match="parent process was killed"):
        step.result()
    wait_until_gone(worker.pid)
    launcher = session.find_device("cpu").launcher
    wait_until(lambda: not launcher.is_importing)
    (first,) = map(psutil.Process, launcher.pids())
    for helper in [*first.children(recursive=True), first]:
        helper.kill()
    assert session.run(abs, -1, device="cpu") == 1
