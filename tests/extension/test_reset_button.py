"""The panel's Reset devices, with a runtime live in the kernel. Polars starts quickest."""

import re

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.waiting import is_alive, wait_until_gone

pytest.importorskip("polars")

START_POLARS = "import polars as pl; pl.DataFrame({'a': [2, 1]}).lazy().sort('a').collect();"
SET_UP = (
    "import asyncio, nbcancel, os, time\n"
    "@nbcancel.on_reset\ndef note(): open('resets', 'a').write('x')\n%steps"
)
CLICK = {"method": "custom", "content": {"event": "click"}}
WAITS = "The reset waits until no cell"


def start_gated(kernel, pause="time.sleep(0.01)", **options):
    """Start a cell that runs until the returned file is made."""
    gate = kernel.folder / "gate"
    gate.unlink(missing_ok=True)
    code = f"print('began', flush=True)\nwhile not os.path.exists('gate'): {pause}"
    return kernel.start(code, **options).wait_for("began"), gate


def question(kernel, pattern):
    """Wait for it, and return its Confirm button."""
    kernel.wait_for_widgets(pattern)
    kernel.wait_until(lambda: len(kernel.buttons("Confirm reset")) == 1, "one Confirm button")
    return kernel.buttons("Confirm reset")[0]


def assert_no_reset_follows(kernel):
    kernel.run("pass")
    kernel.listen_for(0.5)
    assert "Packing" not in kernel.widget_text()
    kernel.run("pass")  # which would wait for a reset that had begun
    assert not (kernel.folder / "resets").exists()


class TestAResetThatDoesNotHappen:
    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, tmp_path_factory):
        with shared_kernel(tmp_path_factory) as kernel:
            kernel.run(f"{START_POLARS}\n{SET_UP}")
            yield kernel

    @pytest.mark.parametrize("pause", ["time.sleep(0.01)", "await asyncio.sleep(0.01)"])
    def test_it_is_called_off_while_it_waits_for_a_cell(self, kernel, pause):
        cell, gate = start_gated(kernel, pause)
        kernel.click("Reset devices")
        kernel.send_comm(question(kernel, r"would restart: Polars in the kernel\."), CLICK)
        kernel.wait_for_widgets(WAITS)
        kernel.click("Call off reset")
        kernel.wait_for_widgets("was called off")
        gate.touch()
        assert cell.wait().status == "ok"
        assert_no_reset_follows(kernel)

    def test_confirm_does_nothing_after_keep(self, kernel):
        cell, gate = start_gated(kernel)
        kernel.click("Reset devices")
        confirm = question(kernel, "would restart")
        kernel.click("Do not reset")
        kernel.send_comm(confirm, CLICK)
        gate.touch()
        cell.wait()
        assert_no_reset_follows(kernel)

    def test_it_is_called_off_while_it_packs(self, kernel):
        kernel.run("class Slow:\n    def __reduce__(self): time.sleep(600)\nslow = Slow()")
        kernel.run(  # or the packing might give the value up before the click
            "from nbcancel.recovery import time_limit as limits\n"
            "limits._BLOCKED_SECONDS *= 100; limits._NO_PROGRESS_SECONDS *= 100"
        )
        kernel.click("Reset devices")
        kernel.wait_for_widgets("Saving your variables")
        kernel.click("Call off reset")
        kernel.wait_for_widgets("was called off")
        kernel.run("del slow")
        assert_no_reset_follows(kernel)


def test_a_reset_that_was_called_off_does_not_come_back_with_a_snapshot(kernel):
    kernel.run(SET_UP)
    # It stands for a runtime that a snapshot can go on with.
    kernel.run("nbcancel.extension.reset_button.live_runtimes = lambda: ['Some']")
    cell, gate = start_gated(kernel)
    crashes = "print('began', flush=True)\nwhile os.path.exists('gate'): time.sleep(0.01)\n"
    queued = kernel.start(crashes + "os._exit(1)", stop_on_error=False)
    kernel.click("Reset devices")
    kernel.send_comm(question(kernel, "would restart: Some"), CLICK)
    kernel.wait_for_widgets(WAITS)
    gate.touch()
    queued.wait_for("began")
    kernel.click("Call off reset")
    kernel.wait_for_widgets("was called off")
    gate.unlink()
    assert (cell.wait().status, queued.wait().ename) == ("ok", "KernelCrashed")
    assert_no_reset_follows(kernel)


def test_an_idle_kernel_is_asked_about_once_and_tried_once(kernel):
    kernel.run(f"{START_POLARS}\n{SET_UP}")
    kernel.run(f"%%step\n{START_POLARS}\nworker = os.getpid(); there = (n for n in [1])")
    kernel.run(
        "def load(): import os; open('loads', 'a').write('x'); os._exit(1)\n"
        "class Fatal:\n    def __reduce__(self): return load, ()\n"
        "fatal, rows = Fatal(), (n for n in [1])\nkept = 7\nkept"
    )
    worker = kernel.value("worker")
    for _ in range(2):
        kernel.click("Reset devices")
    confirm = question(
        kernel, r"would restart: Polars in the kernel, Polars on cpu\.\nIt would empty Out"
    )
    losses = kernel.wait_for_widgets("would lose: (.*)")[1]
    assert {"fatal", "rows", "there"} <= set(re.findall(r"\w+", losses))
    assert is_alive(worker)
    for _ in range(2):
        kernel.send_comm(confirm, CLICK)
    kernel.wait_for_widgets("Restarting Python")
    report = kernel.wait_for_widgets(
        r"(?s)Full reset done.*Polars will start afresh.*Out .* was emptied"
    )[0]
    assert {"cpu", "fatal", "rows", "there"} <= set(re.findall(r"\w+", report))
    wait_until_gone(worker)
    assert kernel.value("kept, 'fatal' in globals()") == (7, False)
    assert kernel.value("nbcancel.get_session().devices[0].runtimes") == ()
    assert [(kernel.folder / name).read_text() for name in ("loads", "resets")] == ["x", "x"]


def test_a_step_cell_is_cancelled_and_the_cells_behind_it_do_not_run(each_kernel):
    kernel = each_kernel
    kernel.run(f"{START_POLARS}\n{SET_UP}")
    cell = kernel.start("%%step --name training\nprint('began', flush=True); time.sleep(600)")
    queued = [kernel.start("ran = True") for _ in range(20)]
    cell.wait_for("began")
    kernel.click("Reset devices")
    confirm = question(
        kernel, r'Polars in the kernel\.\nIt would cancel: cell \[3\] \("training"\)'
    )
    assert not cell.ended
    kernel.send_comm(confirm, CLICK)
    kernel.wait_for_widgets(r"(?s)Polars will start afresh.*Cancelled: cell \[3\] ..training")
    assert cell.wait().ename == "Cancelled"
    assert {each.wait().status for each in queued} == {"aborted"}
    assert kernel.value("'ran' in globals()") is False


def test_it_waits_for_a_cell_that_awaits_and_asks_again_only_about_more(start_kernel):
    kernel = start_kernel(6)
    kernel.run(f"{START_POLARS}\n{SET_UP}")
    cell, gate = start_gated(kernel, "await asyncio.sleep(0.01)")
    queued = kernel.start("rows, lines = (n for n in [1]), (n for n in [1])")
    kernel.click("Reset devices")
    kernel.send_comm(question(kernel, r"would restart: Polars in the kernel\."), CLICK)
    kernel.wait_for_widgets(WAITS)
    gate.touch()
    kernel.wait_for_widgets("would lose: rows, lines")
    assert (cell.wait().status, queued.wait().status) == ("ok", "ok")
    kernel.run("del rows")
    kernel.click("Confirm reset")
    kernel.wait_for_widgets(r"(?s)except lines.*Not kept: lines.*Polars will start afresh")


def test_a_worker_that_has_to_be_forced_takes_its_residents_along(kernel):
    kernel.run(f"{SET_UP}\n%config NbCancel.grace = 0.1")
    kernel.run("%%step\nrows = (n for n in [1])")
    cell = kernel.start_stuck("%%step --name stuck\nsum(range(10**12))")
    kernel.click("Reset devices")
    confirm = question(kernel, r'would cancel: cell \[4\] \("stuck"\)')
    assert re.search("loses?: rows", kernel.widget_text())
    kernel.send_comm(confirm, CLICK)
    kernel.wait_for_widgets(
        r"(?s)except rows\..*\nNot kept: rows \(only in a worker that had to be forced\)"
        r".*\nCancelled: .*stuck"
    )
    assert cell.wait().ename == "Cancelled"


def test_where_there_is_no_restart_it_resets_the_workers_and_says_so(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run("import ipykernel; ipykernel.__version__ = '99.0'")
    kernel.run("%load_ext nbcancel")
    kernel.run(f"{START_POLARS}\n{SET_UP}")
    kernel.run(f"%%step\n{START_POLARS}")
    kernel.click("Reset devices")
    kernel.send_comm(question(kernel, r"It would restart: Polars on cpu\."), CLICK)
    kernel.wait_for_widgets(
        r"(?s)Reset cpu\..*\nNot reset: Polars in the kernel, as .*ipykernel 99"
    )
    assert "--deep" not in kernel.widget_text()


def test_a_loop_of_calls_is_asked_about_once(kernel):
    kernel.run("import nbcancel, time; session = nbcancel.get_session()\n%steps")
    cell = kernel.start("while True: session.submit(time.sleep, 0.5, device='cpu').result()")
    kernel.wait_for_widgets(r"running step \d+ sleep")
    kernel.click("Reset devices")
    asked_about = kernel.wait_for_widgets(r"would cancel: (step \d+)")[1]
    kernel.wait_for_widgets(rf"Recent .* done {asked_about} ")
    kernel.click("Confirm reset")
    kernel.wait_for_widgets(r"Reset cpu\.")
    kernel.stop()
    cell.wait()
