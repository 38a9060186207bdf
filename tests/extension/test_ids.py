"""How ``%cancel`` and ``%wait`` find work: by a cell's number, a step's id or a name."""

import pytest

from tests.harness.shared import shared_kernel

GATE = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run("import nbcancel; session = nbcancel.get_session()")
        yield kernel


@pytest.fixture
def notebook(shared):
    (shared.folder / "go").unlink(missing_ok=True)
    yield shared
    shared.run("%cancel all --force\n%wait")


def start(kernel, flags="", code=""):
    """Start a background cell, and return it and its number."""
    cell = kernel.run(f"%%step --background {flags}\nprint('began', flush=True)\n{GATE}{code}")
    return cell.wait_for("began"), cell.replies[0]["execution_count"]


def running(kernel):
    """The cell's number of each unfinished step, or None for a call."""
    return kernel.value("[s.cell_number for s in session.other_steps() if s.state == 'running']")


def test_the_start_says_how_to_wait_and_to_cancel(notebook):
    cell, n = start(notebook)
    assert cell.stdout.splitlines()[0] == (
        f"Cell [{n}] was started in the background on cpu. "
        f"%wait [{n}] waits for it, and %cancel [{n}] stops it."
    )


def test_the_start_suggests_the_name_if_there_is_one(notebook):
    assert "%cancel run 2 stops it" in start(notebook, "--name run 2")[0].stdout
    notebook.run("%cancel run 2")
    assert running(notebook) == []


def test_cancel_takes_a_cells_number(notebook):
    (_, first), (_, second) = start(notebook), start(notebook)
    assert notebook.run(f"%cancel [{first}]").stdout.startswith(f"Cell [{first}] has ")
    assert running(notebook) == [second]


def test_wait_takes_a_cells_number(notebook):
    _, n = start(notebook, code="answer = 42")
    assert notebook.run(f"open('go', 'w').close()\n%wait [{n}]\nanswer").result == "42"


def test_a_stop_that_was_asked_for_is_no_warning(notebook):
    cell, _ = start(notebook)
    notebook.run("%cancel")
    cell.wait_for("What it had done so far is kept.")
    assert "has stopped" in cell.stdout


def test_an_unknown_id_lists_cells_by_number_and_calls_by_id(notebook):
    _, n = start(notebook)
    notebook.run("call = session.submit(nbcancel.Queue().get)")
    listed = f'Still running: cell [{n}], step {notebook.value("call.id")} ("get").'
    assert notebook.attempt("%cancel [999]").evalue == f"cannot find cell [999]. {listed}"


def test_cancelling_a_cell_that_has_ended_names_those_that_have_not(notebook):
    _, n = start(notebook)
    assert f"Still running: cell [{n}]." in notebook.run("%cancel [2]").stdout


def test_the_advice_to_force_names_the_cell(notebook):
    body = f"with nbcancel.shield():\n    print('began', flush=True)\n    exec({GATE!r})"
    cell = notebook.run(f"%%step --background\n{body}").wait_for("began")
    n = cell.replies[0]["execution_count"]
    assert f"%cancel [{n}] --force forces it" in notebook.run("%cancel").stdout


class TestABareNumber:
    """In a new kernel, cell [2] is step 1."""

    def test_it_means_the_cell_if_that_step_is_an_ended_cell(self, kernel):
        kernel.run("import nbcancel; session = nbcancel.get_session()")
        kernel.run("for _ in range(3): session.run(int)")
        _, n = start(kernel)
        assert kernel.value(f"session.step({n}).state") == "done"
        kernel.run(f"%cancel {n}")
        assert running(kernel) == []

    def test_it_is_refused_if_it_could_mean_a_call_or_a_cell(self, kernel):
        kernel.run("import nbcancel; session = nbcancel.get_session(); session.run(int)")
        kernel.run("call = session.submit(nbcancel.Queue().get)")
        assert (start(kernel)[1], kernel.value("call.id")) == (4, 4)
        assert kernel.attempt("%cancel 4").evalue == (
            'nothing was done, as 4 could mean cell [4] or step 4 ("get"). '
            "Write [4] for the first, or id=4 for the second."
        )
        assert running(kernel) == [None, 4]
        kernel.run("%cancel id=4")
        assert running(kernel) == [4]

    def test_it_is_refused_if_it_could_mean_two_cells(self, kernel):
        kernel.run("import nbcancel; session = nbcancel.get_session(); session.run(int)")
        assert (start(kernel)[1], start(kernel)[1]) == (3, 4)
        assert "Write [4] for the first, or [3] for" in kernel.attempt("%cancel 4").evalue
        assert running(kernel) == [3, 4]

    def test_it_stays_the_id_of_a_background_step(self, kernel):
        kernel.run("import nbcancel; session = nbcancel.get_session(); session.run(int)")
        kernel.run("call = session.submit(divmod, 1, 0)")
        assert (start(kernel)[1], kernel.value("call.id")) == (4, 4)
        assert kernel.attempt("%wait 4").ename == "ZeroDivisionError"


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("all", "all running work"),
        ("' all '", "all running work"),
        *((name, "the number of a cell") for name in ("1", "007", "[4]", "id=4")),
        *((name, "a list") for name in ("1 2", "'1 2'", "1,2", "'[1], all'")),
        *((name, "flag") for name in ("-1", "-x", "'--force'", "'fit --force'")),
        *((name, "blank") for name in ("''", "' '", ",")),
    ],
)
@pytest.mark.parametrize("flags", ["", "--background"])
def test_a_name_that_could_be_an_argument_is_refused(shared, flags, name, why):
    cell = shared.attempt(f"%%step {flags} --name {name}\nprint('ran')")
    assert (cell.ename, cell.stdout) == ("UsageError", "")
    assert why in cell.evalue


@pytest.mark.parametrize("name", ["all data", "fold 1", "0.01", "a - b", "x,y"])
def test_any_other_name_finds_its_cell(notebook, name):
    _, n = start(notebook, f"--name {name}")
    assert notebook.run(f"%cancel {name}").stdout.startswith(f'Cell [{n}] ("{name}") has ')
