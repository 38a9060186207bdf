"""What the panels say in JupyterLab, and whether it can be read."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL

# Each visible piece of a row's first line, and each button.
BOXES = """view => [...view.querySelectorAll('.nbcancel-line > *, button')]
    .filter(each => each.offsetParent && each.textContent.trim())
    .map(each => ({...each.getBoundingClientRect().toJSON(), text: each.textContent,
                   is_cut: each.scrollWidth > each.clientWidth}))"""


def overlap(one, other):
    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
    down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
    return across > 1 and down > 1


@pytest.mark.parametrize("width", [800, 680, 600])
def test_a_narrow_panel_can_be_read_and_used(lab, width, request):
    request.addfinalizer(lambda: lab.page.set_viewport_size({"width": 1100, "height": 1800}))
    lab.set_cells("%steps", "%%step --background --name training\ntime.sleep(600)")
    lab.run(0)
    lab.run(1)
    lab.button("Reset devices").click()
    expect(lab.button("Do not reset")).to_be_visible()
    lab.page.set_viewport_size({"width": width, "height": 1800})
    panel = lab.output(0).locator(".nbcancel-panel")
    lab.button("Cancel").hover()
    boxes, edge = panel.evaluate(BOXES), lab.output(0).bounding_box()
    needed = [
        box for box in boxes if re.search("(?i)training|reset|Cancel|^[\\d.]+ s$", box["text"])
    ]
    assert len(needed) >= 7
    assert [box["text"] for box in needed if box["is_cut"]] == []
    assert [box["text"] for box in boxes if box["right"] > edge["x"] + edge["width"]] == []
    assert [
        (a["text"], b["text"]) for a, b in itertools.combinations(boxes, 2) if overlap(a, b)
    ] == []
    lab.button("Do not reset").click()
    lab.button("Cancel").click()
    lab.expect_shown(0, "none is running")


def test_a_notice_goes_when_work_begins(lab):
    lab.set_cells("%steps", "time.sleep(600)")
    lab.run(0)
    lab.button("Cancel all").click()
    lab.expect_shown(0, "Nothing is running")
    lab.start(1)
    lab.expect_shown(0, "1 running")
    assert "Nothing is running" not in lab.output(0).inner_text()
    lab.stop()


def test_a_report_goes_once_the_user_has_gone_on_and_recent_has_only_their_work(lab):
    lab.set_cells("%steps", "%%step\nfirst = 1", "%%step --background\nsecond = 2")
    lab.run(0)
    lab.run(1)
    lab.button("Reset cpu").click()
    expect(lab.output(0).locator(".nbcancel-message")).to_contain_text("Freed")
    lab.run(2)
    expect(lab.output(0).locator(".nbcancel-message")).to_have_count(0)
    rows = lab.output(0).locator(".nbcancel-recent .nbcancel-line > :nth-child(2)")
    expect(rows.nth(0)).to_have_text(f"cell [{lab.number(2)}] second = 2")
    expect(rows.nth(1)).to_have_text(f"cell [{lab.number(1)}] first = 1")


def test_the_advice_for_a_background_step_works(lab):
    lab.set_cells("%steps", f"%%step --background\nprint('began', flush=True)\n{HOLDS_THE_GIL}", "")
    lab.run(0)
    lab.run(1)
    lab.expect_shown(1, "began")
    lab.button("Cancel").click()
    lab.expect_shown(1, "did not stop at once")
    advice = lab.output(1).inner_text()
    assert "Stop again" not in advice + lab.output(0).inner_text()
    lab.cell(2).locator(".cm-content").fill(re.search(r"run (%cancel .*?),", advice)[1])
    lab.run(2)
    lab.expect_shown(0, "none is running")
    lab.expect_shown(1, "did not stop at once", is_shown=False)


@pytest.mark.parametrize(
    ("magics", "stuck", "place"),
    [
        ("%%capture", FREES_THE_GIL, "line 4"),
        ("%%capture", HOLDS_THE_GIL, "at line 4"),
        ("%%time", FREES_THE_GIL, "line 4"),
        ("%%time", HOLDS_THE_GIL, "in lines 2 to 4"),
        ("%%capture\n%%time", FREES_THE_GIL, "line 5"),
    ],
    ids=["capture", "capture, held", "time", "time, held", "both"],
)
def test_a_cell_under_a_magic_has_its_name_its_line_and_its_warning(lab, magics, stuck, place):
    lab.set_cells("%steps", f"{magics}\nmine = 1\n\n{stuck}")
    lab.run(0)
    lab.start(1)
    lab.expect_shown(1, place)
    lab.stop()
    lab.expect_shown(1, "your variables then go back")
    lab.button("Force stop", 1).click()
    lab.wait(1)
    lab.expect_shown(1, f"It was stuck in native code at line {magics.count('%%') + 3}")
    lab.expect_shown(0, f"cell [{lab.number(1)}] mine = 1")


def test_a_frozen_panel_does_not_say_that_nothing_runs(lab):
    lab.set_cells("%steps", HOLDS_THE_GIL)
    lab.run(0)
    lab.expect_shown(0, "none is running")
    lab.start(1)
    lab.expect_shown(1, "in native code")
    lab.expect_shown(0, "none is running", is_shown=False)
    lab.button("Cancel", 1).click()
    lab.button("Force stop", 1).click()
    lab.expect_shown(0, "none is running")


def test_a_force_inside_an_output_widget_of_the_same_cell_is_quiet(lab):
    code = "import ipywidgets; out = ipywidgets.Output(); display(out)\n"
    lab.set_cells("%steps", f"{code}with out: print('mine', flush=True); {FREES_THE_GIL}", "42")
    lab.run(0)
    lab.start(1)
    lab.expect_shown(1, "mine")
    lab.button("Cancel", 0).click()
    lab.expect_shown(1, "Forcing it now")
    lab.button("Force stop", 0).click()
    lab.expect_shown(1, "as they were before it")
    lab.run(2)
    lab.expect_shown(1, "mine")
    assert "No such comm" not in lab.page.locator(".jp-Notebook").inner_text()
