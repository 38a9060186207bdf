"""The panels in a real Chromium. Each test is a long story, as a front end is slow to start."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.browser import open_notebook

LOAD, VIEW, OTHER_VIEW, BAR, FRAMES, ASKS, SPIN, NATIVE, MANY, DEAF, POLARS = range(11)
CELLS = [
    "%load_ext nbcancel\nimport ipywidgets, nbcancel, os, time; from tqdm import tqdm\n"
    "from IPython.display import clear_output\nipywidgets.Label('my own widget')",
    "%steps",
    "%steps",
    "print('before')\nbar = tqdm(total=2, bar_format='bar at {n}', mininterval=0); bar.update()\n"
    "while not os.path.exists('go'): time.sleep(0.01)\nbar.update(); bar.close(); print('after')",
    "print('first frame')\nwhile os.path.exists('go'): time.sleep(0.01)\n"
    "clear_output(wait=True); print('second'); display('third'); display('fourth')",
    "print('hello', input('name?'))",
    "while True: time.sleep(0.1)",
    "%%step\nsum(range(10**12))",
    "session = nbcancel.get_session()\n"
    "steps = [session.submit(time.sleep, 600, device='cpu') for _ in range(1000)]",
    # As if the connection were slow: the page gives up asking for all widgets at once.
    "nbcancel.extension.loader._loaded._notebook.views._canvas.router._reloads._send_states = bool",
    "import polars; print(polars.DataFrame({'a': [2, 1]}).lazy().sort('a').collect().height)\n"
    "bar = (n for n in [1])",
]


# The tour's test has the other two pairs.
@pytest.mark.parametrize(("front_end", "ipykernel"), [("lab", 7), ("notebook", 6)])
def test_the_panels(tmp_path, front_end, ipykernel):
    with open_notebook(tmp_path, CELLS, ipykernel, front_end) as book:
        book.run(LOAD)
        the_auto_panel_comes_and_goes_without_harm(book, tmp_path / "go")
        book.run(VIEW)
        book.run(OTHER_VIEW)
        the_keyboard_cancels_and_forces_in_all_views(book)
        if front_end == "notebook":
            book.run(DEAF)
        else:
            a_full_reset_waits_for_the_cell_and_the_views_go_on(book)
        it_works_after_a_reload_in_mid_cell(book)
        it_takes_the_themes_colours(book)
        book.run(MANY)
        expect(book.output(VIEW)).to_contain_text("and 990 more")
        book.button("Cancel all", OTHER_VIEW).click()
        expect(book.output(VIEW)).to_contain_text("none is running")


def words(output):
    return output.get("text") or output.get("data", {}).get("text/plain", "")


def the_auto_panel_comes_and_goes_without_harm(book, gate):
    book.start(BAR)
    expect(book.output(BAR)).to_contain_text(re.compile(r"running\s*\d+ s\s*1 of 2"))
    gate.touch()
    book.wait(BAR)
    expect(book.button("Cancel", BAR)).to_have_count(0)

    book.start(FRAMES)
    expect(book.button("Cancel", FRAMES)).to_be_visible()
    gate.unlink()
    book.wait(FRAMES)

    book.start(ASKS)
    expect(book.button("Cancel", ASKS)).to_be_visible()
    book.output(ASKS).locator("input").fill("Ada")
    book.output(ASKS).locator("input").press("Enter")
    book.wait(ASKS)
    expect(book.output(ASKS)).to_contain_text("hello Ada")

    saved = [cell.outputs for cell in book.save().cells]
    assert "widget" not in str(saved[BAR : ASKS + 1])
    lines = [line for output in saved[BAR] for line in words(output).splitlines() if line]
    assert sorted(lines) == ["after", "bar at 2", "before"]
    assert list(map(words, saved[FRAMES])) == ["second\n", "'third'", "'fourth'"]


def the_keyboard_cancels_and_forces_in_all_views(book):
    book.start(NATIVE)
    expect(book.output(VIEW)).to_contain_text("in native code")
    book.button("Reset devices", VIEW).focus()
    book.page.keyboard.press("Tab")
    expect(book.button("Cancel", VIEW)).to_be_focused()
    book.page.keyboard.press("Space")
    for view in (VIEW, OTHER_VIEW, NATIVE):
        expect(book.output(view)).to_contain_text(re.compile(r"◐\s*cancelling"))
        expect(book.button("Force stop", view)).to_be_visible()
    book.page.keyboard.press("Enter")
    expect(book.output(NATIVE)).to_contain_text("Cancelled")
    for view in (VIEW, OTHER_VIEW):
        expect(book.output(view)).to_contain_text(re.compile(r"■\s*cancelled"))


def a_full_reset_waits_for_the_cell_and_the_views_go_on(book):
    book.run(POLARS)
    book.start(SPIN)
    expect(book.button("Cancel", SPIN)).to_be_visible()
    book.button("Reset devices", VIEW).dblclick()
    expect(book.output(OTHER_VIEW)).to_contain_text("would restart: Polars in the kernel")
    book.button("Confirm reset", VIEW).click()
    expect(book.button("Call off reset", VIEW)).to_be_visible()
    book.button("Cancel", SPIN).click()
    expect(book.output(VIEW)).to_contain_text("A reset would lose: bar")
    book.button("Confirm reset", OTHER_VIEW).click()
    for view in (VIEW, OTHER_VIEW):
        expect(book.output(view)).to_contain_text("Polars will start afresh")


def it_works_after_a_reload_in_mid_cell(book):
    book.start(SPIN)
    expect(book.button("Cancel", VIEW)).to_be_visible()
    book.save()
    book.page.reload()
    expect(book.output(LOAD).locator(".widget-label")).to_have_text("my own widget")
    expect(book.output(VIEW)).to_contain_text(re.compile(r"running\s*cell \[\d+\] while True"))
    book.button("Cancel", VIEW).click()
    expect(book.output(OTHER_VIEW)).to_contain_text(
        re.compile(r"cancelled\s*cell \[\d+\] while True")
    )


def it_takes_the_themes_colours(book):
    name = book.output(VIEW).locator(".nbcancel-name").first
    panel = book.output(VIEW).locator(".nbcancel-panel")
    expect(panel).to_have_css("background-color", "rgb(255, 255, 255)")
    book.use_dark_theme()
    expect(panel).to_have_css("background-color", "rgb(33, 33, 33)")
    expect(name).to_have_css("color", "rgb(255, 255, 255)")
