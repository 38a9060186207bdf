"""The user's own widgets survive each recovery, and the page shows the kernel's values."""

import pytest

from tests.harness.recoveries import RESTARTS, recovered

SETUP = """
import ipywidgets as w
from tqdm.notebook import tqdm
seen = []
slider, text, closed = w.IntSlider(7), w.IntText(7), w.Label('kept')
slider.observe(lambda change: seen.append(change.new), 'value')
link = w.link((slider, 'value'), (text, 'value'))
display(w.HBox([slider, text]), closed)
def unnamed():
    button = w.Button(description='Mine'); button.on_click(lambda _: seen.append('click'))
    display(button)
unnamed(); list(tqdm(range(2)))
w.interact(lambda word='first': seen.append(word));
"""


@pytest.fixture(scope="module", params=["force", *RESTARTS])
def after(request, tmp_path_factory):
    during = "pass" if request.param == "deep" else "slider.value = 50; closed.close()"
    with recovered(tmp_path_factory, request.param, SETUP, during) as after:
        yield after


@pytest.fixture
def kernel(after):
    return after.kernel


def test_only_one_that_the_cell_closed_is_named(after):
    named = [line for line in after.report.splitlines() if line.startswith(("Not", "nbcancel: tr"))]
    closed = ["Not kept: closed (its views, which the cell closed). Display it again."]
    assert named == closed * (after.way != "deep")
    assert after.kernel.widgets[after.kernel.value("closed.model_id")]["value"] == "kept"


def test_the_page_and_the_kernel_agree_and_hear_each_other(kernel):
    slider, text = kernel.value("slider.model_id, text.model_id")
    assert (kernel.widgets[slider]["value"], kernel.value("slider.value")) == (7, 7)
    kernel.send_comm(slider, {"method": "update", "state": {"value": 9}, "buffer_paths": []})
    kernel.wait_until(lambda: kernel.widgets[text]["value"] == 9, "the linked widget to follow")
    assert kernel.value("[each for each in seen if type(each) is int]") == [9]


def test_those_that_no_variable_holds_still_call_back(kernel):
    kernel.click("Mine")
    (box,) = [key for key, state in kernel.widgets.items() if state.get("value") == "first"]
    kernel.send_comm(box, {"method": "update", "state": {"value": "next"}, "buffer_paths": []})
    assert kernel.value("{'click', 'next'} <= set(seen)")
