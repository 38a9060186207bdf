"""``%%timeout``, and the default deadline of every cell."""

import pytest

from tests.harness.shared import shared_kernel


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        yield kernel


def test_a_timeout_cell_awaits_binds_and_shows_as_a_plain_cell_does(shared):
    cell = shared.run("%%timeout 2 Min\nimport asyncio\nx = await asyncio.sleep(0, 3)\nx + 1")
    assert (cell.result, shared.value("x")) == ("4", 3)


def test_another_cell_magic_may_follow(shared):
    assert shared.run("%%timeout 1m\n%%time\n3 * 2").result == "6"


def test_a_traceback_counts_the_magics_line(shared):
    assert "----> 3 1 / 0" in shared.attempt("%%timeout 1m\nx = 5\n1 / 0").traceback


def test_a_timeout_ends_the_cell(each_kernel):
    each_kernel.run("import asyncio, nbcancel, time\n%config NbCancel.grace = '100ms'")
    for body in (
        "time.sleep(600)",
        "await asyncio.sleep(600)",
        "%%time\nwhile True: pass",
        "%%timeout 1h\nwhile True: pass",
        "while True:\n  try: time.sleep(1)\n  except: pass",
    ):
        cell = each_kernel.attempt(f"%%timeout 100 ms\n{body}")
        assert cell.ename == "DeadlineExceeded"
        assert cell.evalue.endswith("timed out after 100 ms")
        assert each_kernel.value("nbcancel.get_session().steps[-2].state") == "timed_out"


def test_a_timeout_cancels_a_regular_expression_and_rolls_nothing_back(each_kernel):
    each_kernel.run("import os, re, nbcancel\n%config NbCancel.grace = 60")
    pid, endless = each_kernel.value("os.getpid()"), "re.match('(a+)+$', 'a' * 99 + 'b')"
    for number, snapshot in enumerate(("auto", "off")):
        each_kernel.run(f"%config NbCancel.snapshot = {snapshot!r}")
        cell = each_kernel.attempt(f"before = {number}\nwith nbcancel.timeout(0.2):\n    {endless}")
        assert cell.ename == "DeadlineExceeded"
        assert each_kernel.attempt(f"%%timeout 200ms\n{endless}").ename == "DeadlineExceeded"
        assert each_kernel.value("before, os.getpid()") == (number, pid)


def test_a_deadline_covers_the_drawing_of_figures(kernel):
    kernel.run("import time; calls = []; hook = lambda: time.sleep(calls.pop() if calls else 0)")
    kernel.run("get_ipython().events.register('post_execute', hook)")
    assert kernel.attempt("%%timeout 100ms\ncalls = [1, 600]").ename == "DeadlineExceeded"
    assert kernel.value("calls") == [1]


class TestTheDefaultDeadline:
    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, tmp_path_factory):
        with shared_kernel(tmp_path_factory, arguments=["--NbCancel.timeout=2s"]) as kernel:
            kernel.run("%%timeout 0\nimport nbcancel, time; session = nbcancel.get_session()")
            kernel.run("%%timeout 0\nstep = session.submit(nbcancel.Queue().get)")
            yield kernel

    def test_it_ends_a_cell(self, kernel):
        assert kernel.attempt("time.sleep(600)").ename == "DeadlineExceeded"

    def test_it_ends_a_background_step(self, kernel):
        assert kernel.attempt("%%timeout 1m\n%wait").evalue.startswith("step 3 ")
        kernel.run("%%timeout 0\nassert step.state == 'timed_out'")

    def test_a_timeout_of_0_lifts_it_also_from_the_cells_calls(self, kernel):
        kernel.run("%%timeout 0\nsession.run(time.sleep, 2.2)")

    def test_a_setting_of_0_lifts_it(self, kernel):
        kernel.run("%%timeout 0\n%config NbCancel.timeout = 0")
        cell = kernel.attempt("time.sleep(2.2)")
        kernel.run("%config NbCancel.timeout = '2s'")
        assert cell.status == "ok"
