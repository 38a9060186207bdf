"""A report begins with the variables, calls a cell by its number, and keeps stderr for losses."""

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, SEGFAULTS, crash, force

AS_BEFORE = "Your variables are as they were before it"
CONNECT = """import socket
server = socket.create_server(('127.0.0.1', 0))
con = socket.create_connection(server.getsockname());"""
GENERATOR = "rows = (n for n in range(3))"


def number(cell):
    return cell.replies[0]["execution_count"]


def force_worker(kernel):
    cell = kernel.start_stuck(f"%%step\n{HOLDS_THE_GIL}", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    return cell.wait()


@pytest.fixture(scope="class")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        yield kernel


class TestAPlainCell:
    def test_a_force_that_loses_nothing_is_all_on_stdout(self, shared):
        cell = force(shared, "made = 1")
        first, place, saved = cell.stdout.splitlines()[:3]
        assert first.startswith(f"nbcancel: cell [{number(cell)}] was forced to stop. {AS_BEFORE}.")
        assert place.startswith("It was stuck in native code at line 3")
        assert saved.startswith("Saved from it, but perhaps half done: made.")
        assert not any(line in cell.stderr for line in (first, place, saved))

    def test_a_force_names_its_losses_in_the_first_line_and_explains_them_on_stderr(self, shared):
        shared.run(CONNECT)
        cell = force(shared, "con.send(b'x')")
        assert f"cell [{number(cell)}] was forced to stop. {AS_BEFORE}, except con." in cell.stdout
        assert "Not kept" not in cell.stdout
        assert cell.stderr.endswith("con (a network connection). Connect again to use it.\n")

    def test_a_crash_tells_the_variables_and_the_losses_before_its_cause(self, shared):
        shared.run(CONNECT)
        cell = crash(shared, f"con.send(b'x')\n{SEGFAULTS}")
        headline, variables, loss, *_, cause = cell.evalue.splitlines()
        assert headline.startswith(f"Cell [{number(cell)}] crashed (SIGSEGV) at line 2")
        assert variables.startswith(f"{AS_BEFORE}, except con. Files that it wrote stay written")
        assert loss == "Not kept: con (a network connection). Connect again to use it."
        assert cause.startswith("Most likely")


class TestARestart:
    def test_a_full_reset_has_only_its_losses_on_stderr(self, shared):
        shared.run(GENERATOR)
        cell = shared.run("%reset_devices --deep --yes")
        assert cell.stdout.splitlines() == [
            "Full reset done. Your variables are kept, except rows.",
            "Python was restarted.",
        ]
        assert cell.stderr.startswith("Not kept: rows (")

    def test_it_does_not_call_a_variable_kept_that_has_failed_to_load(self, shared):
        shared.run("class Fails:\n    def __reduce__(self): return int, ('x',)\nfails = Fails()")
        cell = shared.run("%reset_devices --deep --yes")
        assert "Your variables are kept, except fails." in cell.stdout
        assert "fails (lost: ValueError" in cell.stderr

    def test_the_rest_of_its_cell_keeps_that_cells_number(self, shared):
        expected = number(shared.run("pass")) + 1
        cell = force(shared, "%reset_devices --deep --yes")
        assert f"cell [{expected}] was forced to stop" in cell.stdout
        assert (number(cell), number(shared.run("pass"))) == (expected, expected + 1)

    def test_a_force_names_the_cell_and_the_losses(self, shared):
        shared.run(f"%config NbCancel.snapshot = 'off'\n{GENERATOR}")
        for lost in (", except rows", ""):
            cell = force(shared, stuck=FREES_THE_GIL)
            variables = f"Your variables are as the cell left them{lost}."
            assert f"cell [{number(cell)}] was forced to stop. {variables}" in cell.stdout


class TestAWorker:
    def test_that_it_is_ready_is_in_neither_stream(self, shared):
        cell = shared.run("%%step\nprint('mine')")
        assert (cell.stdout, cell.stderr) == ("mine\n", "")
        assert cell.displays[0]["text/plain"].startswith("nbcancel: cpu is ready")

    def test_a_force_that_loses_nothing_is_on_stdout(self, shared):
        cell = force_worker(shared)
        forced = f"cell [{number(cell)}] was forced to stop by ending its cpu worker."
        assert f"{forced} {AS_BEFORE}." in cell.stdout

    def test_a_force_that_loses_a_value_says_so_in_the_same_sentence(self, shared):
        shared.run(f"%%step\n{GENERATOR}")
        lost = "except rows, which was only in the worker. Run the cell that made it again."
        assert f"{AS_BEFORE}, {lost}" in force_worker(shared).stderr

    def test_a_setup_cell_that_is_run_again_has_no_number_of_its_own(self, shared):
        shared.run("%%step --setup\nimport os\nif os.path.exists('fatal'): os._exit(3)")
        (shared.folder / "fatal").touch()
        told = shared.run("%reset_devices").text
        assert "exited with code 3 while running a --setup cell" in told
        assert "step " not in told


@pytest.mark.parametrize("snapshot", ["auto", "off"], ids=["rollback", "restart"])
def test_only_another_page_gets_a_report_again_and_only_once(kernel, snapshot):
    kernel.run(f"%config NbCancel.snapshot = {snapshot!r}")
    force(kernel, stuck=FREES_THE_GIL)
    assert kernel.run("pass").text == ""
    force(kernel, stuck=FREES_THE_GIL)
    kernel.client.session.session = "a reloaded page"
    assert "cell [5] was forced to stop. Your variables are" in kernel.run("pass").stderr
    assert kernel.run("pass").text == ""


def test_capture_hides_no_loss_of_a_reset(kernel):
    kernel.run("%%step\nrows = (n for n in range(3))")
    assert "Not kept: rows" in kernel.run("%%capture\n%reset_devices").stderr
