"""`%%step`. Each worker takes seconds to start under Wine, so few tests end one."""

import sys
import venv

import psutil
import pytest

from tests.harness.stuck import HOLDS_THE_GIL
from tests.harness.waiting import is_alive, wait_until_gone

START_AN_ORPHAN = """
import os, subprocess, sys
sleeper = [sys.executable, '-S', '-c', 'import time; time.sleep(600)']
starter = f'import subprocess as s; print(s.Popen({sleeper}, stdout=s.DEVNULL).pid)'
pids = [os.getpid(), int(subprocess.check_output([sys.executable, '-S', '-c', starter]))]
"""


@pytest.fixture(scope="module")
def kernel(shared):
    shared.run("import asyncio, os, time; kept = 'mine'")
    return shared


def test_output_and_variables_travel(kernel):
    kernel.run("import numpy; sent = numpy.arange(1_000_000)")
    cell = kernel.run("%%step\nprint('é', kept); os.write(2, b'from C\\n'); back = sent * 2")
    assert cell.stdout == "é mine\n" and "from C\n" in cell.stderr
    assert kernel.value("bool((back == sent * 2).all())")


def test_a_value_that_cannot_travel_stays_behind_a_handle(kernel):
    kernel.run("%%step\nnumbers = (n for n in range(5)); next(numbers)")
    assert kernel.run("numbers").result.startswith("<Handle numbers on cpu")
    assert kernel.run("%%step\nnext(numbers)").result == "1"


@pytest.mark.parametrize("wait", ["time.sleep(600)", "asyncio.run(asyncio.sleep(600))"])
def test_stop_keeps_the_worker(kernel, wait):
    code = f"%%step\nbefore = os.getpid(); print('began')\n{wait}"
    cell = kernel.start(code, stop_on_error=False).wait_for("began")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert kernel.run("%%step\nbefore == os.getpid()").result == "True"


def test_a_force_ends_native_code_and_all_that_the_worker_started(kernel):
    kernel.run("%%step" + START_AN_ORPHAN)
    pids = kernel.value("pids")
    cell = kernel.start_stuck(f"%%step\n{HOLDS_THE_GIL}", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    assert cell.wait().ename == "Cancelled" and "by ending its cpu worker" in cell.text
    assert not any(map(is_alive, pids))
    assert kernel.value("kept") == "mine"


def test_a_crash_is_named_and_the_step_is_not_run_again(kernel):
    cell = kernel.attempt("%%step\nimport faulthandler; print('ran'); faulthandler._read_null()")
    assert (cell.ename, cell.stdout) == ("DeviceLost", "ran\n")
    assert "an access violation" in cell.evalue
    assert kernel.value("kept") == "mine"


def test_a_background_step_delivers_and_a_reset_ends_its_worker(kernel):
    kernel.run("%%step --background --name behind\nworker = os.getpid()")
    kernel.run("%wait behind")
    pid = kernel.value("worker")
    assert is_alive(pid)
    kernel.run("%reset_devices")
    assert not is_alive(pid)


def test_a_venvs_worker_is_known_by_its_pid_and_ends_with_a_killed_kernel(
    start_kernel, tmp_path, monkeypatch
):
    venv.create(tmp_path / "env", system_site_packages=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "env" / "Scripts" / "python.exe"))
    kernel = start_kernel()
    kernel.run("%%step" + START_AN_ORPHAN + "prefix = sys.prefix")
    pids, own = kernel.value("pids"), kernel.value("__import__('os').getpid()")
    assert own != kernel.pid  # which is the launcher's
    assert kernel.value("prefix") == str(tmp_path / "env")
    assert str(pids[0]) in kernel.run("%devices").stdout.split()
    psutil.Process(own).kill()
    wait_until_gone(*pids)
