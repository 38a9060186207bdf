"""A front end's own queries, such as those of a variable view, are not the user's cells."""

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL
from tests.harness.vs_code import QUERY

HAS_SNAPSHOT = "bool(nbcancel.recovery.link.Link.current.shared.snapshot)"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run("import nbcancel, os, time; session = nbcancel.get_session()")
        yield kernel


def test_it_takes_no_snapshot(kernel):
    assert kernel.run(HAS_SNAPSHOT, **QUERY).result == "False"
    assert kernel.run(HAS_SNAPSHOT).result == "True"


def test_it_is_not_listed_and_takes_no_number(kernel):
    before = kernel.value("[step.id for step in session.steps]")
    assert kernel.run("session.run(lambda: len(session.steps))", **QUERY).result == f"{len(before)}"
    assert kernel.value("[step.id for step in session.steps]") == [*before, before[-1] + 1]


def test_a_slow_one_has_no_line_and_no_default_timeout(kernel):
    kernel.run("%config NbCancel.timeout = 0.5")
    query = kernel.attempt("time.sleep(1.4); print('rows')", **QUERY)
    kernel.run("%config NbCancel.timeout = 0")
    assert (query.status, query.text, query.all_messages) == ("ok", "rows\n", query.messages)


def test_stop_ends_one_and_gives_no_advice(kernel):
    code = "try: print('began', flush=True); time.sleep(600)\nfinally: time.sleep(0.8)"
    query = kernel.start(code, stop_on_error=False, **QUERY).wait_for("began")
    kernel.stop()
    assert (query.wait().ename, query.stderr) == ("Cancelled", "")


def test_news_of_a_background_step_waits_for_the_users_cell(kernel):
    kernel.run("%%step --background\nwhile not os.path.exists('go'): time.sleep(0.01)\nx = 1")
    kernel.run("x = 2; (step,) = session.other_steps()")
    assert kernel.run("open('go', 'w').close(); step.result()", **QUERY).stderr == ""
    assert kernel.run("1", **QUERY).stderr == ""
    assert "%take" in kernel.run("1").stderr


def test_a_cell_that_a_widget_runs_is_the_users(kernel):
    kernel.run("import ipywidgets; button = ipywidgets.Button(description='Mine')")
    kernel.run("button.on_click(lambda _: get_ipython().run_cell('clicked = 1'))")
    kernel.click("Mine")
    assert "clicked = 1" in kernel.value("[step.name for step in session.steps]")


def test_one_in_native_code_is_forced_and_the_next_cell_has_the_report(start_kernel):
    kernel = start_kernel()
    number = kernel.run("kept = 7").replies[0]["execution_count"]
    query = kernel.start_stuck(FREES_THE_GIL, stop_on_error=False, **QUERY)
    kernel.stop()
    kernel.stop_again()
    assert (query.wait().ename, query.text, kernel.run("1", **QUERY).text) == (
        "Cancelled",
        "",
        "",
    )
    cell = kernel.run("kept, len(In)")
    assert (cell.result, cell.replies[0]["execution_count"]) == (f"(7, {number + 2})", number + 1)
    assert "a query of the front end was forced to stop" in cell.stdout


def test_a_variable_view_loads_only_what_it_names_after_a_restart(kernel):
    kernel.run("import numpy; big = numpy.ones(10**7)\n%reset_devices --deep --yes")
    view = """def view():
    for value in list(globals().values()):
        repr(value), isinstance(value, dict), hasattr(value, 'shape')
thread = __import__('threading').Thread(target=view); thread.start(); thread.join()
[type(value).__name__ for value in list(globals().values())].count('NotLoaded') > 0"""
    assert kernel.run(view, **QUERY).result == "True"
    assert kernel.run("type(big).__name__", **QUERY).result == "'ndarray'"
