"""The advice after a Stop that was not enough: it is there for as long as it applies."""

import pytest

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL

CLEANS_UP = """import os, time
try: print('began', flush=True); time.sleep(600)
finally:
    while not os.path.exists('go'): time.sleep(0.01)"""


@pytest.mark.parametrize("magic", ["", "%%step\n", "%%capture --no-stdout\n"])
def test_it_goes_when_the_cell_ends_by_itself(kernel, magic):
    cell = kernel.start(magic + CLEANS_UP).wait_for("began")
    kernel.stop()
    cell.wait_for_advice("cell [2] did not stop at once. While it runs, press Stop again")
    assert cell.advice
    (kernel.folder / "go").touch()
    assert (cell.wait().advice, cell.stderr) == ("", "")


@pytest.mark.parametrize(
    ("snapshot", "stuck"),
    [("auto", HOLDS_THE_GIL), ("auto", FREES_THE_GIL), ("off", FREES_THE_GIL)],
    ids=["held", "free", "restart"],
)
def test_it_goes_with_a_process_that_is_replaced(kernel, snapshot, stuck):
    kernel.run(f"%config NbCancel.snapshot = {snapshot!r}")
    cell = kernel.start_stuck(stuck)
    kernel.stop()
    cell.wait_for_advice("Forcing it now would")
    kernel.stop_again()
    assert (cell.wait().ename, cell.advice) == ("Cancelled", "")


def test_it_follows_the_cell_out_of_a_shield(kernel):
    kernel.run("import nbcancel, os, time")
    cell = kernel.start("""try:
    with nbcancel.shield():
        print('began', flush=True)
        while not os.path.exists('go'): time.sleep(0.01)
finally: time.sleep(600)""").wait_for("began")
    kernel.stop()
    cell.wait_for_advice("shield()")
    (kernel.folder / "go").touch()
    cell.wait_for_advice("press Stop again")
    assert "shield" not in cell.advice


def test_stop_is_advised_for_background_work_only_to_the_cell_that_waits(kernel):
    starter = kernel.run(f"%%step --background\nprint('began', flush=True)\n{HOLDS_THE_GIL}")
    starter.wait_for("began")
    kernel.run("%cancel [2]")
    starter.wait_for_advice("run %cancel [2] --force")
    kernel.run("%cancel [2] --force")
    kernel.wait_until(lambda: not starter.advice, "the advice to go")

    kernel.run(f"%%step --background\nprint('began', flush=True)\n{HOLDS_THE_GIL}").wait_for(
        "began"
    )
    waiter = kernel.start("%wait")
    kernel.wait_for_widgets("%wait")
    kernel.stop()
    waiter.wait_for_advice("cell [5] did not stop at once. While it runs, press Stop again")
    kernel.stop_again()
    assert (waiter.wait().ename, waiter.advice) == ("Cancelled", "")


def test_a_console_is_not_told_of_an_unanswered_input(kernel):
    """It would take the message that JupyterLab needs for a restart."""
    cell = kernel.start("input()")
    kernel.wait_until(lambda: kernel.prompts, "the prompt")
    kernel.stop()
    assert (cell.wait().ename, cell.outputs("shutdown_reply")) == ("Cancelled", [])
