"""Without a snapshot, a force takes the variables to a fresh interpreter."""

from types import SimpleNamespace

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import FREES_THE_GIL
from tests.harness.waiting import is_alive

STEPS = "__import__('nbcancel').get_session().steps"
BEFORE = """
import os, random, subprocess, threading, numpy as np, os.path as paths, xml.dom.minidom
os.mkdir('sub'); os.chdir('sub'); os.environ['CARRIED'] = 'yes'
class Mine:
    def scaled(self): return factor * 2
class Hangs:
    def __reduce__(self): lock = threading.Lock(); lock.acquire(); lock.acquire()
class FailsToLoad:
    def __reduce__(self): return divmod, (1, 0)
hangs, fails, rows = Hangs(), FailsToLoad(), (n for n in range(3))
healthy = [2]; fails.shared = healthy; pair = [fails, healthy]; last = [healthy]
factor = 1; mine = Mine(); array = np.arange(4); view = array[1:]; holder = {'a': array}
server = subprocess.Popen(['sleep', '600']).pid
globals().update({f'like_a_descriptor_{n}': n for n in range(200)})
random.seed(1); expected = random.random(); random.seed(1)
"""
OTHER_EXTENSION = """
def load_ipython_extension(shell):
    shell.register_magic_function(lambda line: len(line), magic_name='other')
"""


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def forced(request, tmp_path_factory):
    """A cell that two Stops have forced, with the cells behind and after it."""
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        (kernel.folder / "other.py").write_text(OTHER_EXTENSION)
        kernel.run("%config NbCancel.snapshot = 'off'\n%load_ext other\n%steps")
        before = kernel.run(f"{BEFORE}\nprint({STEPS}[-1].id)")
        cell = kernel.start_stuck(f"bound = 1\n{FREES_THE_GIL}")
        queued = kernel.start("ran = True")
        kernel.stop()
        warning = (
            cell.wait_for_advice("a restarted Python").wait_for_advice("Forcing it now").advice
        )
        kernel.stop_again()
        yield SimpleNamespace(
            kernel=kernel,
            warning=warning,
            step=int(before.stdout) + 1,
            cell=cell.wait(),
            queued=queued.wait(),
            after=kernel.run("pass"),
        )


@pytest.fixture
def kernel(forced):
    return forced.kernel


def test_the_cell_is_cancelled_and_the_one_behind_it_aborted(forced):
    assert (forced.cell.ename, forced.queued.status) == ("Cancelled", "aborted")


def test_the_report_says_where_the_cell_was(forced):
    assert f"It was stuck in native code at line 3: {FREES_THE_GIL}" in forced.cell.stdout


def test_the_report_calls_the_cell_by_its_number(forced):
    assert forced.cell.stdout.startswith("nbcancel: cell [4] was forced to stop. ")


def test_the_warning_and_the_report_name_what_cannot_be_written(forced):
    named = "hangs (reading it did not end); rows (cannot pickle"
    assert (named in forced.warning, named in forced.cell.stderr) == (
        True,
        True,
    )


def test_the_next_cell_names_what_could_not_be_loaded(forced):
    assert "fails, pair (lost: ZeroDivisionError" in forced.after.stderr


def test_a_value_that_fails_to_load_costs_no_other(kernel):
    assert kernel.value("healthy, last") == ([2], [[2]])


def test_cells_are_numbered_on(forced):
    assert [cell.replies[0]["execution_count"] for cell in (forced.cell, forced.after)] == [4, 5]


def test_steps_are_numbered_on(forced):
    assert forced.kernel.value(f"{STEPS}[0].id") > forced.step


def test_what_the_cell_had_bound_is_kept(kernel):
    assert kernel.value("bound") == 1


def test_an_instance_keeps_its_class_which_sees_the_notebooks_globals(kernel):
    kernel.run("factor = 5")
    assert kernel.value("mine.scaled(), isinstance(mine, Mine)") == (10, True)


def test_aliases_and_views_hold(kernel):
    kernel.run("view[0] = 9")
    assert kernel.value("holder['a'] is array, array.tolist()") == (True, [0, 9, 2, 3])


def test_submodules_are_imported_again(kernel):
    assert kernel.value("xml.dom.minidom.__name__") == "xml.dom.minidom"


def test_the_folder_and_the_environment_are_kept(kernel):
    assert kernel.value("paths.basename(os.getcwd()), os.environ['CARRIED']") == ("sub", "yes")


def test_random_numbers_go_on(kernel):
    assert kernel.value("random.random() == expected")


def test_an_earlier_cells_subprocess_goes_on(kernel):
    assert is_alive(kernel.value("server"))


def test_other_extensions_are_loaded_again(kernel):
    assert kernel.run("%other word").result == "4"


def test_settings_are_kept(kernel):
    assert kernel.run("%config NbCancel.snapshot").result == "'off'"


def test_the_panels_buttons_work(kernel):
    cell = kernel.start_stuck("while True: pass", stop_on_error=False)
    kernel.click("Cancel all")
    assert cell.wait().ename == "Cancelled"
