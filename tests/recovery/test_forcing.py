"""What forces a stuck cell, and what must not."""

import pytest

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, force
from tests.harness.waiting import wait_until


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_cells_that_run_all_queued_before_the_extension_loaded_are_aborted(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel, load=False)
    codes = ["%load_ext nbcancel", "%config NbCancel.grace = 0.1"]
    codes += [f"%%timeout 0.3\n{HOLDS_THE_GIL}", *["1"] * 5]
    cells = [kernel.start(code) for code in codes]
    assert [cell.wait().status for cell in cells] == ["ok", "ok", "error", *["aborted"] * 5]
    assert cells[2].ename == "DeadlineExceeded"


@pytest.mark.parametrize(
    "code",
    [
        f"%%timeout 0.2\nawait asyncio.sleep(0)\n{FREES_THE_GIL}",
        f"with nbcancel.timeout(0.2): {HOLDS_THE_GIL}",
        "nbcancel.get_session().run(sum, range(10**12), timeout=0.2)",
        f"%%timeout 0.2\nwith nbcancel.shield(): {HOLDS_THE_GIL}",
        "%%timeout 0.2\nThreadPoolExecutor().submit(sum, range(10**12)).result()",
    ],
)
def test_timeouts_force_too(kernel, code):
    kernel.run("import asyncio, nbcancel; from concurrent.futures import ThreadPoolExecutor")
    kernel.run("%config NbCancel.grace = 0.1\n%config NbCancel.shield_limit = 0.5")
    cell = kernel.attempt(code)
    assert (cell.ename, "was stuck in native code" in cell.stdout) == ("DeadlineExceeded", True)
    assert kernel.value("nbcancel.get_session().steps[-2].state") == "timed_out"


def test_one_stop_or_another_steps_deadline_destroys_nothing(kernel):
    kernel.run("import ctypes, nbcancel, os; pid = os.getpid()\n%config NbCancel.grace = 0")
    # usleep through PyDLL keeps the GIL, and the blocked signals let it run to its end.
    hold = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "open('began', 'w').close(); ctypes.PyDLL(None).usleep(2_500_000)\n"
        "signal.pthread_sigmask(signal.SIG_SETMASK, [])"
    )
    submit = "nbcancel.get_session().submit(nbcancel.Queue().get, timeout=0.5)"
    cell = kernel.start(f"{submit}\n{hold}", stop_on_error=False)
    wait_until((kernel.folder / "began").exists)
    kernel.stop()
    assert "was forced to stop" not in cell.wait().text
    assert kernel.value("pid == os.getpid()")


def test_a_forced_cells_own_thread_in_native_code_ends_too(kernel):
    kernel.run("import os; from concurrent.futures import ThreadPoolExecutor; pid = os.getpid()")
    kernel.run("%config NbCancel.grace = 60")
    force(kernel, stuck=f"ThreadPoolExecutor().submit(lambda: {FREES_THE_GIL}).result()")
    assert kernel.value("pid != os.getpid()")


def test_where_there_is_no_recovery_a_stuck_cell_is_pointed_to_step(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run("import ipykernel; ipykernel.__version__ = '99.0'")
    kernel.run("%load_ext nbcancel")
    cell = kernel.start_stuck(FREES_THE_GIL)
    kernel.stop()
    cell.wait_for_advice("under %%step it always can")
