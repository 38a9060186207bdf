"""``%reset_devices --deep``: what it asks, and what it puts back."""

import re
from types import SimpleNamespace

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel


class TestALossThatIsNotConfirmed:
    @pytest.fixture(scope="class", **EACH_IPYKERNEL)
    @classmethod
    def shared(cls, request, tmp_path_factory):
        with shared_kernel(tmp_path_factory, request.param) as kernel:
            yield kernel

    @pytest.fixture
    def kernel(self, shared):
        shared.run("rows = (n for n in range(3))")
        return shared

    def test_where_nobody_can_be_asked_it_is_named(self, kernel):
        cell = kernel.attempt("%reset_devices --deep", allow_stdin=False)
        assert ("would lose: rows" in cell.stdout, "add --yes" in cell.stderr) == (True, True)
        assert kernel.value("next(rows)") == 0

    def test_no_for_an_answer_resets_nothing(self, kernel):
        kernel.answers.append("n")
        assert kernel.attempt("%reset_devices --deep").ename == "Cancelled"
        assert kernel.value("next(rows)") == 0


class TestALossThatIsConfirmed:
    @pytest.fixture(scope="class", **EACH_IPYKERNEL)
    @classmethod
    def reset(cls, request, tmp_path_factory):
        with shared_kernel(tmp_path_factory, request.param) as kernel:
            kernel.run(
                "import nbcancel, sys; sys.mine = True; rows = (n for n in range(3)); kept = 1\n"
                "@nbcancel.on_reset\ndef note(): open('resets', 'a').write('x')"
            )
            kernel.run("%%step --setup\nimport sys; sys.prepared = True")
            kernel.answers += ["n", "y"]
            kernel.attempt("%reset_devices --deep")
            cell, queued = kernel.start("%reset_devices --deep"), kernel.start("kept, sys.mine")
            yield SimpleNamespace(kernel=kernel, cell=cell.wait(), queued=queued.wait())

    def test_the_cell_succeeds_and_names_it(self, reset):
        assert reset.cell.status == "ok"
        assert "Not kept: rows" in reset.cell.stderr

    def test_a_queued_cell_runs_with_the_rest(self, reset):
        assert reset.queued.result == "(1, True)"

    def test_setup_cells_run_on_the_new_worker(self, reset):
        assert reset.kernel.run("%%step\nsys.prepared").result == "True"

    def test_a_reset_hook_runs_once_and_stays_registered(self, reset):
        assert (reset.kernel.folder / "resets").read_text() == "x"
        reset.kernel.run("%reset_devices")
        assert (reset.kernel.folder / "resets").read_text() == "xx"


def test_out_alone_is_no_reason_to_ask_but_is_reported(kernel):
    kernel.run("6 * 7")
    report = kernel.run("%reset_devices --deep", allow_stdin=False).stdout
    assert "Out (IPython's cache of cell results) was emptied." in report
    assert kernel.value("Out") == {}


def test_with_yes_the_devices_steps_end_before_the_packing(kernel):
    kernel.run(
        "%%step --background --name counting\nimport time\ntry:\n"
        "    open('began', 'w').close(); time.sleep(600)\nfinally:\n    reached = 3"
    )
    kernel.wait_until((kernel.folder / "began").exists)
    report = kernel.run("%reset_devices --deep --yes").stdout
    assert re.search(r'Also reset: cpu\.\nCancelled: cell \[2\] \("counting"\)', report)
    assert kernel.value("reached") == 3


def test_it_must_be_on_a_line_of_its_own(kernel):
    assert "line of its own" in kernel.attempt("if True:\n    %reset_devices --deep").stderr
