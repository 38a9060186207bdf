import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.harness.browser import open_notebook
from tests.harness.waiting import wait_until_gone

TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"
LOAD, DATA, PANEL, FIRST_STEP, STUCK, STILL_HERE, _, SAME_KERNEL = range(8)


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_the_tour_in_jupyterlab(tmp_path, ipykernel):
    with open_notebook(tmp_path, TOUR, ipykernel) as lab:
        for cell in (LOAD, DATA, PANEL, FIRST_STEP):
            lab.run(cell)
        panel = lab.output(PANEL)
        expect(lab.output(FIRST_STEP)).to_contain_text("array([")
        worker = int(re.search(r"pid (\d+)", lab.output(FIRST_STEP).inner_text())[1])

        lab.start(STUCK)
        expect(panel).to_contain_text(
            re.compile(r"a very long sum\s*cpu\s*running\s*[1-9][\d.]* s")
        )
        if ipykernel == 7:
            panel.get_by_role("button", name="Cancel", exact=True).click()
        else:
            lab.stop()
        expect(lab.output(STUCK)).to_contain_text("has not stopped yet")
        lab.page.screenshot(path=tmp_path / "stuck.png")
        panel.get_by_role("button", name="Force stop").click()
        expect(lab.output(STUCK)).to_contain_text("Cancelled")
        wait_until_gone(worker)

        lab.run(STILL_HERE)
        expect(lab.output(STILL_HERE)).to_contain_text("((2000, 500), (500,))")
        lab.button("Reset devices").click()
        expect(panel.locator(".nbcancel-message")).to_contain_text(re.compile(r"cpu.*pid \d+"))
        lab.run(SAME_KERNEL)
        expect(lab.output(SAME_KERNEL)).to_have_text(re.compile(r"\(2000, 500\)$"))
