"""A notebook that is saved, reloaded or restarted while a cell runs."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import LOAD
from tests.harness.browser import open_notebook
from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL
from tests.harness.waiting import wait_until

PANEL, SLOW = 1, 2
STAND_INS = {
    PANEL: "nbcancel: this panel is not connected. Run %steps to show it again.",
    SLOW: "mine nbcancel: this cell had not ended when its output was last updated. "
    "If it is still running, the toolbar's Stop button (■) stops it.",
}


def expect_only_the_stand_ins(book):
    for index, words in STAND_INS.items():
        expect(book.output(index)).to_have_text(words, use_inner_text=True)


@pytest.mark.parametrize("front_end", ["lab", "notebook"])
def test_a_restart_and_a_reopening_leave_plain_words(tmp_path, front_end):
    cells = [LOAD, "%steps", f"print('mine', flush=True)\n{FREES_THE_GIL}"]
    with open_notebook(tmp_path, cells, front_end=front_end) as book:
        book.run(0)
        book.run(PANEL)
        book.start(SLOW)
        book.button("Cancel", SLOW).click()
        book.expect_shown(SLOW, "did not stop at once")
        assert "nbcancel: this" not in book.page.locator(".jp-Notebook").inner_text()
        saved = book.save()
        book.restart_kernel()
        expect_only_the_stand_ins(book)

        book.save()
        book.page.reload()
        for index in STAND_INS:  # which JupyterLab says only after a search
            expect(book.output(index)).to_contain_text("model not found")
        expect_only_the_stand_ins(book)
    texts = [out.data["text/plain"] for out in saved.cells[SLOW].outputs if "data" in out]
    assert not re.search("running|cancelling|not stopped", " ".join(texts))


@pytest.mark.parametrize("is_saved", [True, False], ids=["saved", "not saved"])
def test_a_reloaded_page_can_stop_a_cell_that_holds_the_gil(lab, is_saved):
    lab.set_cells("kept = 42", "%steps", f"print('mine', flush=True)\n{HOLDS_THE_GIL}", "kept")
    lab.run(0)
    lab.run(PANEL)
    lab.save()
    lab.start(SLOW)
    lab.expect_shown(SLOW, "in native code")
    if is_saved:
        lab.save()
    lab.page.reload()
    expect(lab.output(PANEL)).to_have_text(STAND_INS[PANEL], use_inner_text=True)
    lab.expect_shown(SLOW, "Stop button", is_shown=is_saved)

    def has_ended():
        lab.stop()
        return "idle" in lab.page.evaluate(
            "window.jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus"
        )

    wait_until(has_ended, "the Stops to end it")
    lab.run(3)
    lab.expect_shown(3, "42")
    lab.expect_shown(3, "was forced to stop. Your variables are as they were before it")
    assert not re.search("Loading|Error", lab.page.locator(".jp-Notebook").inner_text())


def test_a_reloaded_line_still_cancels_and_then_leaves_plain_words(lab):
    lab.set_cells("time.sleep(600)")
    lab.start(0)
    expect(lab.button("Cancel")).to_be_visible()
    lab.save()
    lab.page.reload()
    lab.button("Cancel").click()
    expect(lab.output(0)).to_have_text(STAND_INS[SLOW].removeprefix("mine "), use_inner_text=True)
