"""The supervisor starts early if a fork loses nothing, and otherwise late, harming nothing."""

import contextlib
import os
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.harness.stuck import START_A_THREAD, crash, force
from tests.harness.waiting import PATIENCE, wait_until

# What makes a load late, the words for it, and what must still be true afterwards.
LATE = {
    "thread": (START_A_THREAD, "the thread", "waiting.is_alive()"),
    "child": (
        "import subprocess; child = subprocess.Popen('read x; exit 7', shell=True, stdin=-1)",
        "child processes",
        "child.communicate() and child.returncode == 7",
    ),
    "native thread": (
        "import ctypes, os; libc = ctypes.CDLL(None); thread = ctypes.c_ulong()\n"
        "libc.pthread_create(ctypes.byref(thread), None, libc.sleep, 600)",
        "a library's threads",
        "libc.pthread_kill(thread, 0) == 0 and os.getpid() == first",
    ),
    "lock": (
        "import fcntl, os; file = open('locked', 'w'); fcntl.lockf(file, fcntl.LOCK_EX)",
        "locked",
        "f' {os.getpid()} ' in open('/proc/locks').read()",
    ),
    "polars": (
        "import polars as pl; df = pl.DataFrame({'k': [1, 1]}); df.group_by('k').len()",
        "Polars",
        "df.group_by('k').len()['len'][0] == 2",
    ),
}


@pytest.mark.parametrize("name", LATE)
def test_a_late_load_harms_nothing_and_says_so_once(start_kernel, name):
    kernel, (before, why, check) = start_kernel(load=False), LATE[name]
    kernel.run(f"first = __import__('os').getpid()\n{before}")
    assert why in kernel.run("%load_ext nbcancel").stderr
    assert kernel.run("%reload_ext nbcancel").text == ""
    assert kernel.value(check)


@pytest.mark.parametrize("ipykernel", [6, 7])
@pytest.mark.parametrize("first", [crash, force])
def test_after_a_late_load_it_recovers_and_then_covers_all(start_kernel, ipykernel, first):
    kernel = start_kernel(ipykernel, load=False)
    kernel.run(f"import os; rows = (n for n in range(9))\n{START_A_THREAD}")
    cells = [kernel.start(code) for code in ("%load_ext nbcancel", "next(rows)", "next(rows)")]
    assert [cell.wait().result for cell in cells] == [None, "0", "1"]
    first(kernel)
    crash(kernel, "os.kill(os.getpid(), 9)")
    assert kernel.value("next(rows)") == 2


def test_after_a_late_load_the_users_own_faulthandler_hides_no_crash(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(START_A_THREAD + "%load_ext nbcancel")
    kernel.run("import faulthandler; faulthandler.enable()")
    assert "(SIGSEGV) at line 1" in crash(kernel).evalue


@contextlib.contextmanager
def starving_zeromq(pid):
    """A block in which the threads that write that process's sockets get next to no CPU."""
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            for task in Path(f"/proc/{pid}/task").iterdir():
                if (task / "comm").read_text().startswith("ZMQbg/IO"):
                    os.sched_setaffinity(int(task.name), core)
                    os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
            yield
        finally:
            rival.kill()


def test_output_that_is_on_its_way_at_the_load_arrives(start_kernel):
    kernel = start_kernel(load=False, env={"NBCANCEL_LOG": "log"})
    (log := kernel.folder / "log").touch()
    # More than the front end and the system hold, and fewer than a stock kernel starts to drop at.
    kernel.client.iopub_channel.socket.rcvhwm = 10
    flood = kernel.start("for _ in range(900): display({'text/plain': 'x' * 50_000}, raw=True)")
    loading = kernel.start("%load_ext nbcancel")
    wait_until(lambda: "starting the supervisor" in log.read_text())  # reading no message
    with starving_zeromq(kernel.pid):
        kernel.listen_for(1)
    assert (len(flood.wait().displays), loading.wait().status) == (900, "ok")


def test_what_a_late_load_cannot_survive_is_at_least_explained(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(START_A_THREAD + "%load_ext nbcancel")
    cell = kernel.start_stuck("while True: pass")
    os.kill(kernel.pid, signal.SIGKILL)
    assert "at line 2: while True" in cell.wait().evalue
    assert "loaded too late" in cell.evalue


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_imports_and_open_files_do_not_make_it_late(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel, load=False)
    kernel.run(
        "import os, random, numpy as np; a = np.ones((300, 300)); a @ a\n"
        "file = open('out', 'w'); file.write('once'); random.seed(1); state = random.getstate()"
    )
    assert kernel.run("%load_ext nbcancel\nfile.close()\n6 * 7").result == "42"
    assert kernel.value("os.getppid(), random.getstate() == state, int((a @ a)[0, 0])") == (
        kernel.pid,
        True,
        300,
    )
    assert (kernel.folder / "out").read_text() == "once"


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_the_history_has_each_cell_once(start_kernel, ipykernel):
    kernel, codes = start_kernel(ipykernel, load=False), ["1", "%load_ext nbcancel", "2"]
    assert [kernel.run(code).text for code in codes] == [""] * 3
    kernel.manager.request_shutdown()
    kernel.manager.provisioner.process.wait(PATIENCE)
    database = sqlite3.connect(kernel.folder / ".ipython/profile_default/history.sqlite")
    assert [code for (code,) in database.execute("select source_raw from history")] == codes
    database.close()


def test_the_rest_of_the_loading_cell_behaves_as_on_a_stock_kernel(start_kernel):
    def transcript(first):
        kernel, rest = start_kernel(load=False), "import asyncio\nprint(await asyncio.sleep(0, 1))"
        cell = kernel.attempt(f"{first}\n{rest}\n\n\n\n\n1 / 0\nprint(2)")
        return cell.status, cell.ename, cell.stdout, cell.traceback

    assert transcript("%load_ext nbcancel") == transcript("%load_ext autoreload")


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_loaded_by_a_setting_it_is_early(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel, load=False, arguments=["--IPKernelApp.extensions=nbcancel"])
    kernel.run("import os")
    crash(kernel, "os.kill(os.getpid(), 9)")


def test_a_supervisor_that_cannot_start_costs_only_recovery(start_kernel):
    kernel = start_kernel(load=False)
    cell = kernel.run("import tempfile; tempfile.tempdir = '/no such folder'\n%load_ext nbcancel")
    assert "could not start its helper process" in cell.stderr
    assert kernel.attempt("%%timeout 10ms\nwhile True: pass").ename == "DeadlineExceeded"


@pytest.mark.parametrize("before", ["", START_A_THREAD], ids=["early", "late"])
def test_the_reply_waits_for_a_front_end_that_is_slow_to_reconnect(start_kernel, before):
    kernel = start_kernel(load=False)
    shell = kernel.client.shell_channel.socket
    shell.disconnect(address := shell.last_endpoint.decode())
    shell.reconnect_ivl = 700  # which holds only for a new connection
    shell.connect(address)
    kernel.run(f"{before}%load_ext nbcancel")


@pytest.mark.parametrize("first", ["library", "extension"])
def test_a_librarys_own_handler_for_sigsegv_stays(start_kernel, first):
    cells = ["import ctypes; c = ctypes.CDLL(None); c.signal(11, c.getpid)", "%load_ext nbcancel"]
    kernel = start_kernel(load=False)
    for code in cells if first == "library" else cells[::-1]:
        kernel.run(code)
    for code in ("pass", "%unload_ext nbcancel"):
        assert kernel.run(f"{code}\nc['raise'](11)").result == "0"
