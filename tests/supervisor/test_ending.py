"""The process that Jupyter started stands for the whole kernel, and ends when that is meant to."""

import os
import signal

import pytest

from tests.harness.stuck import SEGFAULTS, START_A_THREAD, crash
from tests.harness.waiting import PATIENCE, wait_until_gone

# One that Python starts, and one that C does, which stays in the kernel's process group.
CHILDREN = """import ctypes, subprocess
server = subprocess.Popen(['sleep', '600']); ctypes.CDLL(None).system(b'sleep 600 &');"""


@pytest.mark.parametrize(
    "how", ["shut down", "restart", "exit()", "terminate", "kill the first pid"]
)
@pytest.mark.parametrize(
    ("ipykernel", "is_late"), [(6, False), (7, False), (7, True)], ids=["6", "7", "late-7"]
)
def test_the_kernel_ends_completely_after_a_recovery(start_kernel, ipykernel, is_late, how):
    kernel = start_kernel(ipykernel, load=False)
    kernel.run(START_A_THREAD * is_late + "%load_ext nbcancel")
    crash(kernel)
    kernel.run(CHILDREN)
    cell = kernel.start_stuck("while True: pass", stop_on_error=False)
    pids, process = [p.pid for p in kernel.tagged_processes()], kernel.manager.provisioner.process
    if how in ("shut down", "exit()"):
        kernel.stop()
        cell.wait()
        kernel.manager.request_shutdown() if how == "shut down" else kernel.run("exit()")
        assert process.wait(PATIENCE) == 0
    elif how == "restart":
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(PATIENCE)
    else:
        os.kill(process.pid, signal.SIGTERM if how == "terminate" else signal.SIGKILL)
    wait_until_gone(*pids)
    assert "has died" not in (kernel.folder / "kernel.log").read_text()


@pytest.mark.parametrize("how", ["shut down", "kill the first pid"])
def test_a_supervisor_beside_the_kernel_ends_with_it(start_kernel, how):
    kernel = start_kernel(load=False)
    kernel.run(START_A_THREAD + "%load_ext nbcancel")
    pids = [process.pid for process in kernel.tagged_processes()]
    assert len(pids) > 1
    kernel.manager.request_shutdown() if how == "shut down" else os.kill(kernel.pid, signal.SIGKILL)
    wait_until_gone(*pids)


SLOW_TO_ANSWER = """
import atexit, time
kernel = get_ipython().kernel
def note(when):
    with open("seen", "a") as file: print(when, kernel.iopub_thread.thread.is_alive(), file=file)
async def shut_down(*request):
    await kernel.shutdown_request(*request); time.sleep(0.5); note("answering")
kernel.control_handlers["shutdown_request"] = shut_down
atexit.register(note, "exiting");
"""


def test_output_works_until_shut_down_is_answered_and_exit_handlers_have_run(each_kernel):
    each_kernel.run(SLOW_TO_ANSWER)
    crash(each_kernel)
    each_kernel.manager.request_shutdown()
    assert each_kernel.manager.provisioner.process.wait(PATIENCE) == 0
    assert (each_kernel.folder / "seen").read_text() == "answering True\nexiting True\n"


def test_with_no_snapshot_the_user_is_told_why_the_kernel_died(each_kernel):
    each_kernel.run("%config NbCancel.snapshot = 'off'")
    current, cell = each_kernel.process(), each_kernel.start_stuck("while True: pass")
    queued = each_kernel.start("pass")
    each_kernel.wait_for_requests()
    current.send_signal(signal.SIGSEGV)
    assert "crashed (SIGSEGV) at line 2: while True" in cell.wait().evalue
    assert "variables are lost: there was no backup" in cell.traceback
    assert queued.wait().status == "aborted"
    assert each_kernel.manager.provisioner.process.wait(PATIENCE) == 128 + signal.SIGSEGV


def test_it_is_the_crashed_cell_that_is_told_and_not_only_a_subshells(kernel):
    kernel.run("%config NbCancel.snapshot = 'off'")
    subshell = kernel.ask("create_subshell_request")["subshell_id"]
    code = "print('began', flush=True); __import__('time').sleep(600)"
    beside = kernel.start_in(subshell, code).wait_for("began")
    assert "SIGSEGV" in kernel.attempt(SEGFAULTS).evalue
    assert "variables are lost" in beside.wait().evalue


def test_a_crash_between_cells_is_reported_under_the_last_one_and_in_jupyters_log(kernel):
    current, last = kernel.process(), kernel.run("x = 1")
    current.send_signal(signal.SIGABRT)
    last.wait_for("The kernel crashed (SIGABRT) while no plain cell was running")
    kernel.manager.provisioner.process.wait(PATIENCE)
    assert "SIGABRT" in (kernel.folder / "kernel.log").read_text()


def test_a_crash_that_repeats_in_the_rollback_is_a_clean_death(kernel):
    kernel.run(
        "import os; from nbcancel._util import Participant, participants\n"
        "class Crashes(Participant):\n"
        "    def after_recovery(self, recovery): os.abort()\n"
        "participants.add(crashes := Crashes())"
    )
    cell = kernel.attempt(SEGFAULTS)
    assert "SIGSEGV" in cell.evalue
    assert "the recovery failed too" in cell.evalue
    assert kernel.manager.provisioner.process.wait(PATIENCE) != 0


def test_a_crash_that_repeats_as_the_archive_loads_is_a_clean_death(kernel):
    kernel.run("import os\nclass Crashes:\n    def __reduce__(self): return os.abort, ()")
    kernel.run("crashes = Crashes()")
    cell = kernel.attempt("%reset_devices --deep --yes")
    assert "the recovery failed too" in cell.evalue
    assert kernel.manager.provisioner.process.wait(PATIENCE) != 0


def test_after_unloading_a_crash_is_a_stock_kernels_death(kernel):
    kernel.run("%unload_ext nbcancel")
    cell = kernel.start(SEGFAULTS)
    kernel.wait_until(lambda: not kernel.manager.is_alive(), "its death")
    assert (cell.replies, cell.outputs("error", "stream")) == ([], [])
