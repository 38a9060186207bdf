"""The line that appears under a cell that has run for a second."""

import itertools
import json
import subprocess
import sys

import nbformat
import pytest

from tests.harness.kernel import is_auto_panel, kernel_environment

WIDGET = "application/vnd.jupyter.widget-view+json"
UNTIL_TOLD = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"


def panels(cell):
    return [out for out in cell.all_displays if is_auto_panel(out) and WIDGET in out["data"]]


def wait_for_panel(cell, count=1):
    cell.kernel.wait_until(lambda: len(panels(cell)) >= count, "the panel")


def wait_until_drawn(kernel):
    """Until the cell waits for input, and the line has had more than one chance to appear."""
    kernel.wait_until(lambda: kernel.prompts, "the prompt")
    first = kernel.wait_for_widgets(r"running \d+ s")[0]
    kernel.wait_until(lambda: first not in kernel.widget_text(), "a later frame")


def release(cell):
    (cell.kernel.folder / "go").touch()
    return cell.wait()


def assert_no_trace(cell):
    kernel = cell.kernel
    kernel.wait_until(lambda: not kernel.widgets, "every widget to be closed")
    ours = filter(is_auto_panel, (message["content"] for message in cell.all_messages))
    last = {out["transient"]["display_id"]: out["data"] for out in ours}
    assert last and list(last.values()) == [{"text/plain": ""}] * len(last)


@pytest.mark.parametrize("magic", ["", "%%step\n"], ids=["plain", "worker"])
def test_it_appears_cancels_and_goes(each_kernel, magic):
    cell = each_kernel.start(f"{magic}print('mine')\nwhile True: pass")
    wait_for_panel(cell)
    assert WIDGET in panels(cell)[0]["data"]
    each_kernel.wait_for_widgets(r"running \d+ s .*while True: pass")
    each_kernel.click("Cancel", of="mine")
    assert (cell.wait().ename, cell.stdout) == ("Cancelled", "mine\n")
    assert not cell.outputs("clear_output")
    assert_no_trace(cell)


def test_it_shows_the_progress_of_a_map_that_the_cell_waits_for(kernel):
    kernel.start("import nbcancel, time\nnbcancel.get_session().map(time.sleep, [0.1] * 5000)")
    kernel.wait_for_widgets(r"[1-9]\d* of 5,000")


def test_it_leaves_no_thread(kernel):
    cell = kernel.start(UNTIL_TOLD)
    wait_for_panel(cell)
    assert_no_trace(release(cell))
    names = "[thread.name for thread in __import__('threading').enumerate()]"
    kernel.wait_until(lambda: "nbcancel-panel" not in kernel.value(names), "the painter to end")


def test_it_can_be_switched_off(kernel):
    kernel.run("%config NbCancel.auto_panel = False")
    assert not panels(kernel.run("import time; time.sleep(1.5)"))


def test_it_does_not_set_off_a_clear_that_waits(kernel):
    kernel.run("import IPython.display")
    cell = kernel.start("print('last frame'); IPython.display.clear_output(wait=True); input();")
    wait_until_drawn(kernel)
    kernel.client.input("")
    cell.wait()
    kinds = [message["msg_type"] for message in cell.all_messages]
    assert "display_data" not in kinds[kinds.index("clear_output") :]


def test_it_comes_back_after_the_cell_has_cleared_it(kernel):
    cell = kernel.start(f"{UNTIL_TOLD}\nimport IPython; IPython.display.clear_output()\ninput()")
    wait_for_panel(cell)
    (kernel.folder / "go").touch()
    wait_for_panel(cell, 2)
    kernel.client.input("")
    assert_no_trace(cell.wait())


def test_it_stays_out_of_an_output_widget(kernel):
    kernel.run("import ipywidgets, time; out = ipywidgets.Output()")
    cell = kernel.start("with out: input()\ninput()")
    wait_until_drawn(kernel)
    kernel.client.input("")
    wait_for_panel(cell)
    before = itertools.takewhile(lambda m: m["msg_type"] != "display_data", cell.all_messages)
    states = [m["content"]["data"]["state"] for m in before if m["msg_type"] == "comm_msg"]
    assert not ["", *(state["msg_id"] for state in states if "msg_id" in state)][-1]


def test_a_line_that_ends_in_a_return_is_moved_and_not_lost(kernel):
    cell = kernel.start(f"print('Loaded 10 files', end='\\r', flush=True)\n{UNTIL_TOLD}")
    wait_for_panel(cell)
    assert release(cell).stdout.endswith("Loaded 10 files\r")


def test_a_cell_can_export_all_widgets_meanwhile(kernel):
    kernel.run("import ipywidgets, os; sliders = [ipywidgets.IntSlider() for _ in range(200)]")
    cell = kernel.start("while not os.path.exists('go'): ipywidgets.Widget.get_manager_state()")
    kernel.wait_until(lambda: panels(cell) or cell.ended, "the panel")
    assert release(cell).status == "ok"


@pytest.mark.parametrize("total", ["np.int16(3000)", "np.float32('nan')", "np.array(3000)"])
def test_odd_progress_prints_nothing(kernel, total):
    kernel.run("import io, numpy as np, tqdm")
    bar = f"bar = tqdm.tqdm(total={total}, initial=np.int16(2000), file=io.StringIO(), ncols=0, "
    cell = kernel.start(f"{bar}bar_format='{{n}}')\n{UNTIL_TOLD}")
    kernel.wait_for_widgets("2,000 (of 3,000|done)")
    assert release(cell).text == ""


@pytest.mark.parametrize("snapshot", ["auto", "off"], ids=["rollback", "restart"])
def test_a_forced_cell_leaves_no_trace(kernel, snapshot):
    kernel.run(f"%config NbCancel.snapshot = {snapshot!r}")
    cell = kernel.start("import hashlib; hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)")
    kernel.click("Cancel", of="hashlib")
    kernel.click("Force stop")
    assert cell.wait().ename == "Cancelled"
    assert_no_trace(cell)
    again = kernel.start("while True: pass")
    kernel.click("Cancel", of="while True")
    assert again.wait().ename == "Cancelled"


@pytest.mark.parametrize(
    "command",
    [
        ["nbconvert", "--to=notebook", "--execute", "--output=out.ipynb", "in.ipynb"],
        ["papermill", "--kernel=python3", "--language=python", "in.ipynb", "out.ipynb"],
    ],
    ids=["nbconvert", "papermill"],
)
def test_it_stays_out_of_unattended_runs(tmp_path, command):
    cells = ["%load_ext nbcancel", "import time; print(1); time.sleep(1.5); print(2)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    environment = kernel_environment(IPYTHONDIR=str(tmp_path))
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=environment, check=True)
    saved = json.loads((tmp_path / "out.ipynb").read_text())
    assert {output["output_type"] for output in saved["cells"][1]["outputs"]} == {"stream"}
    assert "widgets" not in saved["metadata"]
