"""Our buttons under a real mouse and keyboard."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL
from tests.harness.waiting import wait_until

SUBMIT = """def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)
    os.remove(name)
steps = [session.submit(wait_for, name, name=name) for name in ('one', 'two', 'three')]
%steps"""


def cancel_of(lab, name):
    return lab.output(0).locator(f'button[title$=": {name}"]')


def aim_at(lab, button):
    expect(button).not_to_have_class(re.compile("settling"))
    button.hover()
    return button.bounding_box()


def press_mouse(lab):
    """Wherever the pointer is. Playwright's own click would wait for its button."""
    lab.page.mouse.down()
    lab.page.mouse.up()


def three_steps(lab):
    lab.set_cells(SUBMIT, "print([step.state for step in steps])")
    lab.run(0)
    expect(lab.button("Cancel")).to_have_count(3)


def expect_states(lab, *states):
    lab.run(1)
    lab.expect_shown(1, str(list(states)))


def click_again_once_two_is_there(lab, first, milliseconds):
    """The page's clock is held meanwhile, so that a slow machine cannot make the moment pass."""
    three_steps(lab)
    place = aim_at(lab, cancel_of(lab, "one"))
    set_clock = "now => { performance.now = () => now; }"
    began = lab.page.evaluate("performance.now()")
    lab.page.evaluate(set_clock, began)
    try:
        first()
        wait_until(lambda: cancel_of(lab, "two").bounding_box() == place, "the next row to move")
        lab.page.evaluate("() => new Promise(requestAnimationFrame)")
        lab.page.evaluate(set_clock, began + milliseconds)
        lab.page.evaluate("() => new Promise(requestAnimationFrame)")
        press_mouse(lab)
    finally:
        lab.page.evaluate("() => { delete performance.now; }")


@pytest.mark.parametrize("milliseconds", [150, 300])
def test_a_double_click_cancels_one_step(lab, milliseconds):
    click_again_once_two_is_there(lab, lambda: press_mouse(lab), milliseconds)
    expect_states(lab, "cancelled", "running", "running")


def test_a_click_meant_for_a_step_that_has_just_ended_cancels_no_other(lab):
    click_again_once_two_is_there(lab, (lab.path.parent / "one").touch, 300)
    expect_states(lab, "done", "running", "running")


def test_a_button_that_has_settled_takes_the_click(lab):
    click_again_once_two_is_there(lab, lambda: press_mouse(lab), 600)
    expect(lab.button("Cancel")).to_have_count(1)
    expect_states(lab, "cancelled", "cancelled", "running")


@pytest.mark.parametrize("stuck", [HOLDS_THE_GIL, FREES_THE_GIL], ids=["held", "free"])
def test_force_stop_is_where_cancel_was_and_the_advice_goes(lab, stuck):
    lab.set_cells(f"print('mine', flush=True)\n{stuck}")
    lab.start(0)
    place = aim_at(lab, lab.button("Cancel"))
    press_mouse(lab)
    lab.expect_shown(0, re.compile("did not stop at once.*Forcing it now would", re.DOTALL))
    assert lab.button("Force stop").bounding_box() == place
    press_mouse(lab)
    lab.wait(0)
    lab.expect_shown(0, "Cancelled")
    assert not re.search("Stop again|Forcing it", str(lab.save().cells[0].outputs))


def test_the_focus_stays_on_its_button_when_another_step_ends(lab):
    three_steps(lab)
    cancel_of(lab, "three").focus()
    (lab.path.parent / "one").touch()
    expect(lab.button("Cancel")).to_have_count(2)
    expect(cancel_of(lab, "three")).to_be_focused()
    lab.page.keyboard.press("Space")
    expect(lab.button("Cancel")).to_have_count(1)
    expect_states(lab, "done", "running", "cancelled")


def test_the_focus_stays_in_the_panel_after_a_press(lab):
    three_steps(lab)
    panel = lab.output(0).locator(".nbcancel-panel")
    cancel_of(lab, "one").press("Space")
    expect(panel).to_be_focused()
    lab.page.keyboard.press("Tab")
    expect(lab.button("Cancel all")).to_be_focused()
    expect_states(lab, "cancelled", "running", "running")

    lab.set_cells("%steps", "%%step\nrows = (n for n in range(3))")
    lab.run(0)
    lab.run(1)
    lab.button("Reset devices").press("Space")
    expect(lab.button("Do not reset")).to_be_visible()
    expect(lab.button("Reset devices")).to_be_focused()
    lab.button("Do not reset").press("Space")
    expect(panel).to_be_focused()


def test_the_focus_goes_to_the_cell_when_its_line_goes(lab):
    lab.set_cells("time.sleep(600)")
    lab.start(0)
    lab.button("Cancel").press("Space")
    lab.wait(0)
    expect(lab.cell(0)).to_be_focused()


@pytest.mark.parametrize(
    ("code", "clicks"),
    [
        ("input('name?')", True),
        ("%%step\nimport getpass; getpass.getpass()", True),
        ("%%timeout 0.5s\ninput('name?')", False),
        ("import threading; threading.Timer(0.5, os.abort).start()\ninput('name?')", False),
    ],
    ids=["cancel", "worker", "timeout", "crash"],
)
def test_cells_run_after_an_input_that_was_not_answered(lab, code, clicks):
    lab.set_cells(code, "print('hello', input('again?'))")
    lab.start(0)
    expect(lab.output(0).locator("input")).to_have_count(1)
    if clicks:
        lab.button("Cancel").click()
    lab.wait(0)
    lab.start(1)
    lab.output(1).locator("input").fill("Ada")
    lab.output(1).locator("input").press("Enter")
    lab.expect_shown(1, "hello Ada")
    expect(lab.page.get_by_role("dialog")).to_have_count(0)


def test_the_line_stays_in_sight_beside_a_long_output(lab):
    lab.set_cells("print('more\\n' * 300, 'last', flush=True); time.sleep(600)")
    lab.start(0)
    lab.button("Cancel").wait_for()
    lab.page.locator(".jp-WindowedPanel-outer").evaluate("page => { page.scrollTop = 2000; }")
    expect(lab.cell(0).locator(".cm-content")).not_to_be_in_viewport()
    expect(lab.button("Cancel")).to_be_in_viewport()
    lab.stop()


def test_a_panel_that_a_printing_cell_nudges_can_be_used(lab):
    lab.set_cells("for n in range(2000): print(n, flush=True); time.sleep(0.3)", "%steps")
    lab.run(1)
    lab.start(0)
    lab.expect_shown(0, "5\n6")
    lab.button("Cancel all").click()
    lab.expect_shown(0, "Cancelled")
