from playwright.sync_api import expect

from tests.harness.browser import open_notebook
from tests.harness.waiting import wait_until

LOAD, SLIDER, STUCK, QUEUED, AFTER, DEEP, LAST = range(7)
CELLS = [
    "%load_ext nbcancel\nimport ipywidgets, os, time; rows = (n for n in range(3)); kept = 41",
    "label, slider = ipywidgets.Label('old words'), ipywidgets.IntSlider(7)\n"
    "slider.observe(lambda change: setattr(label, 'value', f'saw {change.new}'), 'value')\n"
    "display(label, slider)\n%steps",
    "next(rows); slider.value = 50\n"
    "while not os.path.exists('seen'): time.sleep(0.01)\n"
    "open('began', 'w').close(); sum(range(10**12))",
    "print('must not run')",
    "label.value = 'new words'; next(rows), kept + 1",
    "%reset_devices --deep --yes",
    "while True: pass",
]


def test_run_all_with_a_stuck_plain_cell(tmp_path):
    with open_notebook(tmp_path, CELLS) as lab:
        lab.command("notebook:run-all-cells")
        readout = lab.output(SLIDER).locator(".widget-readout")
        expect(readout).to_have_text("50")
        (tmp_path / "seen").touch()
        wait_until((tmp_path / "began").exists)
        for _ in range(2):
            lab.page.wait_for_timeout(700)  # or the two presses would count as one
            lab.stop()
        expect(lab.output(STUCK)).to_contain_text("as they were before it")
        expect(readout).to_have_text("7")
        lab.wait_for_kernel()
        expect(lab.cell(QUEUED).locator(".jp-InputPrompt")).to_have_text("[ ]:")
        expect(lab.output(QUEUED)).to_be_empty()
        lab.run(AFTER)
        expect(lab.output(AFTER)).to_contain_text("[4]:(0, 42)")
        expect(lab.output(SLIDER)).to_contain_text("new words")

        lab.run(DEEP)
        expect(lab.output(DEEP)).to_contain_text("Python was restarted")
        lab.output(SLIDER).get_by_role("slider").press("ArrowRight")
        expect(lab.output(SLIDER)).to_contain_text("saw 8")
        lab.start(LAST)
        lab.output(SLIDER).get_by_role("button", name="Cancel", exact=True).click()
        expect(lab.output(LAST)).to_contain_text("Cancelled")
