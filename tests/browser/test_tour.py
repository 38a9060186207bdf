"""The tour, cell by cell, with the presses that its text asks for."""

import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from nbcancel.cancel import PRESS_SECONDS
from tests.harness.browser import open_notebook
from tests.harness.waiting import wait_until

TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"
LOAD, FIT, STUCK, AFTER_STOP, CRASH, AFTER_CRASH, RESET, AFTER_RESET, PANEL = range(9)


def stop_twice(lab):
    lab.stop()
    pressed = time.monotonic()
    expect(lab.button("Force stop")).to_be_visible()
    wait_until(lambda: time.monotonic() > pressed + 2 * PRESS_SECONDS, "no double click")
    lab.stop()


# The panels' test has the other two pairs.
@pytest.mark.parametrize(("front_end", "ipykernel"), [("lab", 6), ("notebook", 7)])
def test_the_tour(tmp_path, front_end, ipykernel):
    with open_notebook(tmp_path, TOUR, ipykernel, front_end) as lab:
        lab.run(LOAD)
        lab.run(FIT)
        expect(lab.output(FIT)).to_contain_text("array([")
        predicted = re.search(r"array\(.*\)", lab.output(FIT).inner_text())[0]

        lab.start(STUCK)
        expect(lab.button("Cancel")).to_be_visible()
        if ipykernel == 7:
            lab.button("Cancel").click()
            lab.button("Force stop").click()
        else:
            stop_twice(lab)
        expect(lab.output(STUCK)).to_contain_text("Cancelled")
        lab.run(AFTER_STOP)
        expect(lab.output(AFTER_STOP)).to_contain_text(predicted)

        lab.run(CRASH)
        expect(lab.output(CRASH)).to_contain_text("KernelCrashed")
        lab.run(AFTER_CRASH)
        expect(lab.output(AFTER_CRASH)).to_contain_text(predicted)

        lab.run(RESET)
        lab.run(AFTER_RESET)
        expect(lab.output(AFTER_RESET)).to_contain_text(predicted)

        lab.run(PANEL)
        lab.button("Reset devices").click()
        lab.button("Confirm reset").click()
        expect(lab.button("Confirm reset")).to_be_hidden()
