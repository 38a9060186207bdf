"""``%take`` lists what forced and background cells have set aside, and takes what is named."""

import re

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import force

GATE = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
FORGET_OFFERS = """
session = __import__('nbcancel').get_session()
for step in session.steps: session.forget(step)
%reset -f"""
FRAGILE = """
class Fragile:
    def __init__(self): self.n = 1
    def __setstate__(self, state):
        if __import__('os').path.exists('broken'): raise OSError('no licence')
        open('loaded', 'w').close()
        vars(self).update(state)"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        yield kernel


@pytest.fixture
def notebook(shared):
    """The shared kernel, with no variable and nothing on offer."""
    shared.run(FORGET_OFFERS)
    for name in ("go", "broken", "loaded"):
        (shared.folder / name).unlink(missing_ok=True)
    return shared


def number(cell):
    return f"[{cell.replies[0]['execution_count']}]"


def rows(kernel, line="%take"):
    """The listing's rows, each as its name, type, cell and notes."""
    lines = kernel.run(line).stdout.splitlines()[2:-1]
    return [(*re.split(r"  +", row), "")[:4] for row in lines]


def refusal(kernel, line):
    cell = kernel.attempt(line)
    assert (cell.ename, cell.stdout, cell.stderr.count("\n")) == ("UsageError", "", 1), cell.text
    return cell.stderr


def withhold(kernel, code, meanwhile):
    """Run a background cell whose values clash with those of ``meanwhile``."""
    (kernel.folder / "go").unlink(missing_ok=True)
    cell = kernel.run(f"%%step --background\n{GATE}{code}")
    kernel.run(meanwhile)
    (kernel.folder / "go").touch()
    kernel.attempt("%wait")
    return cell


def test_a_good_model_is_replaced_only_when_it_is_named(notebook):
    notebook.run("model = {'epochs': 100}")
    refit = force(notebook, "model['epochs'] = 3; losses = [0.9]")
    (command,) = set(re.findall(r"%take\b", refit.text))
    cell = f"cell {number(refit)}"
    assert rows(notebook, command) == [
        ("losses", "list", cell, "may be half done"),
        ("model", "dict", cell, "may be half done; would replace your model"),
    ]
    assert notebook.value("model, 'losses' in dir()") == ({"epochs": 100}, False)

    assert notebook.run("%take losses").stdout.startswith(f"Took losses from {cell}.\n")
    assert notebook.value("model, losses") == ({"epochs": 100}, [0.9])

    taken = notebook.run("%take model")
    assert f"Took model from {cell}, in place of the model that you had." in taken.stdout
    assert taken.stderr.startswith("model may be half done")
    assert notebook.value("model") == {"epochs": 3}


def test_a_finished_background_cells_value_is_not_half_done(notebook):
    cell = withhold(notebook, "x = 'theirs'", "x = 'mine'")
    assert rows(notebook) == [("x", "str", f"cell {number(cell)}", "would replace your x")]
    assert notebook.run("%take x").stderr == ""
    assert notebook.value("x") == "theirs"


def test_a_failed_background_cells_value_may_be_half_done(notebook):
    withhold(notebook, "x = 'theirs'; 1 / 0", "x = 'mine'")
    assert rows(notebook)[0][3].startswith("may be half done")


def test_a_stopped_background_cells_value_may_be_half_done(notebook):
    cell = notebook.run(f"%%step --background\nx = 1; print('began', flush=True)\n{GATE}")
    cell.wait_for("began")
    notebook.run("x = 2\n%cancel\n%wait")
    assert rows(notebook)[0][3].startswith("may be half done")


def test_what_would_be_replaced_is_judged_when_it_lists(notebook):
    withhold(notebook, "x = 'theirs'", "x = 'mine'")
    notebook.run("del x")
    assert rows(notebook)[0][3] == ""


def test_a_forced_cells_imports_can_be_taken(notebook):
    force(notebook, "import xml.dom.minidom, wave as sound")
    assert "copy" not in notebook.run("%take xml sound").stdout
    assert notebook.value("xml.dom.minidom.__name__, sound.__name__") == ("xml.dom.minidom", "wave")


def test_listing_loads_nothing(notebook):
    notebook.run(FRAGILE)
    force(notebook, "made = Fragile()")
    assert rows(notebook)[0][:2] == ("made", "Fragile")
    assert not (notebook.folder / "loaded").exists()


def test_a_value_that_cannot_be_loaded_keeps_all_from_being_taken(notebook):
    notebook.run(FRAGILE)
    force(notebook, "fine = 1; made = Fragile()")
    (notebook.folder / "broken").touch()
    assert re.search("made .* cannot be loaded.*no licence", refusal(notebook, "%take fine made"))
    assert notebook.value("'fine' in dir()") is False
    (notebook.folder / "broken").unlink()
    assert notebook.run("%take fine, made\nfine + made.n").result == "2"


def test_a_value_that_went_with_its_worker_is_not_taken(notebook):
    withhold(notebook, "rows = (n for n in [1])", "rows = 'mine'")
    notebook.run("%reset_devices")
    assert "cannot be loaded" in refusal(notebook, "%take rows")
    assert notebook.value("rows") == "mine"


def test_an_unknown_name_keeps_all_from_being_taken(notebook):
    withhold(notebook, "x = 'theirs'", "x = 'mine'")
    assert "no cell offers y. On offer: x." in refusal(notebook, "%take x y")
    assert notebook.value("x") == "mine"


def test_it_says_when_nothing_is_on_offer(notebook):
    assert notebook.run("%take").stdout.startswith("Nothing is on offer.")
    assert "Nothing is on offer." in refusal(notebook, "%take x")


def test_the_newest_cell_wins_unless_another_is_chosen(notebook):
    old, new = (number(withhold(notebook, f"x = {n}", f"x = -{n}")) for n in (1, 2))
    assert [row[3] for row in rows(notebook)][1].endswith(f"needs --from {old}")
    said = notebook.run("%take x").stdout
    assert f"from cell {new}" in said and f"--from {old}" in said
    assert notebook.value("x") == 2
    assert notebook.run(f"%take x --from {old}\nx").result == "1"


def test_from_limits_the_list(notebook):
    first = number(withhold(notebook, "x = 1", "x = 0"))
    withhold(notebook, "y = 1", "y = 0")
    assert [row[0] for row in rows(notebook, f"%take --from {first}")] == ["x"]


def test_from_a_cell_with_nothing_names_those_that_have_values(notebook):
    cell = number(withhold(notebook, "x = 1", "x = 0"))
    said = refusal(notebook, "%take x --from [1]")
    assert f"nothing to take from cell [1]. These have values: cell {cell}." in said


def test_taking_it_again_changes_nothing_and_says_so(notebook):
    for n in (1, 2):
        withhold(notebook, f"x = [{n}]", f"x = -{n}")
    notebook.run("%take x")
    assert rows(notebook)[0][3] == "you have it already"
    assert notebook.run("%take x").stdout.startswith("Left x unchanged")
    assert notebook.value("x") == [2]


def test_a_value_that_was_taken_before_is_said_to_have_the_users_changes(notebook):
    withhold(notebook, "x = [1]", "x = 0")
    notebook.run("%take x\nx.append(2); x = 0")
    assert rows(notebook)[0][3].endswith("taken before")
    assert "any changes that you made" in notebook.run("%take x").stdout


def test_it_says_what_no_longer_shares_an_object(notebook):
    notebook.run("model = best = [0]")
    force(notebook, "model.append(1)")
    said = notebook.run("%take model").stdout
    assert "The model that you had is still in best." in said and "shares nothing" in said
    assert notebook.value("model, best") == ([0, 1], [0])


def test_a_value_that_was_dropped_is_named_and_no_older_one_stands_in(notebook):
    withhold(notebook, "big = 'oldest'", "big = 'mine'")
    dropped = number(force(notebook, "big = bytes(17 * 2**20)"))
    force(notebook, "small = 1")
    assert f"dropped to free memory: big of cell {dropped}" in notebook.run("%take").stderr
    assert "dropped to free memory" in refusal(notebook, "%take big")
    assert notebook.value("big") == "mine"


def test_it_does_not_work_in_a_worker(notebook):
    assert "%take does not work under %%step" in notebook.attempt("%%step\n%take").text


def test_a_restart_names_the_results_that_were_not_taken(kernel):
    kernel.run(f"%%step --background\n{GATE}left, taken = [1], [2]")
    kernel.run("left = taken = None; open('go', 'w').close()\n%wait\n%take taken")
    report = kernel.run("%reset_devices --deep --yes").stderr
    assert "the left of cell [2]" in report
    assert "taken" not in report
