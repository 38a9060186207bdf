"""Values that stay in the worker, and variables that cannot leave the notebook."""

import pytest

HOME = "next(d for d in __import__('nbcancel').get_session().devices if d.name == 'cpu')"


def test_only_the_leaves_of_plain_containers_become_handles(notebook):
    notebook.run("box = alias = {'n': 1}")
    notebook.run("%%step\ng = (i for i in range(9)); box['parts'] = [g, (2, g)]; box['n'] = 2")
    assert notebook.value("alias['n'], alias['parts'][0] is alias['parts'][1][1] is g") == (2, True)
    assert "on cpu" in notebook.run("g").result
    assert notebook.run("%%step\nnext(g), next(box['parts'][0])").result == "(0, 1)"


@pytest.mark.parametrize("use", ["g + 1", "2 * g", "len(g)", "g.send", "g[0]", "g()", "f'{g:.2f}'"])
def test_using_a_handle_as_the_value_says_what_to_do(notebook, use):
    notebook.run("%%step\ng = (i for i in range(9))")
    message = notebook.attempt(use).evalue
    assert message.startswith("g stays on cpu") and "%%step" in message and ".fetch()" in message


def test_a_resident_is_released_with_its_last_handle(notebook):
    notebook.run("%%step\ndef f():\n  try: yield\n  finally: open('freed', 'w')\ng = f(); next(g)")
    notebook.run("other = g; del g")
    notebook.run("%%step\npass")
    assert not (notebook.folder / "freed").exists()
    assert notebook.value(f"'g' in {HOME}.residents")
    notebook.run("del other")
    notebook.run("%%step\npass")
    assert (notebook.folder / "freed").exists()
    assert not notebook.value(f"'g' in {HOME}.residents")


def test_a_lost_resident_names_itself_and_the_cause(notebook):
    notebook.run("%%step\ng = (i for i in range(9))")
    notebook.run("%reset_devices --yes")
    for use in (
        "%%step\nnext(g)",
        "g.fetch()",
        "%%step\nif True or 1 / 0:\n  for _ in [1]: next(g)",
    ):
        cell = notebook.attempt(use)
        assert (
            cell.ename == "DeviceLost" and cell.evalue.startswith("g ") and "reset" in cell.evalue
        )
    notebook.run("%%step\ng = 1")


def test_a_resident_sees_the_notebooks_classes_and_arrays_as_they_are_now(notebook):
    notebook.run(
        "import numpy as np, threading\nw = np.zeros(3)\n"
        "class T:\n  rate = 1\n  def __init__(s, w): s.lock = threading.Lock(); s.w = w[1:]\n"
        "  def fit(s): s.w += s.rate"
    )
    notebook.run("%%step\nt = T(w)")
    notebook.run("T.rate = 5; w[1] = 10")
    notebook.run("%%step\nt.fit()")
    assert notebook.value("w.tolist()") == [0, 15, 5]
    notebook.run("%%step --background\nt.fit()")
    notebook.run("%wait")
    assert notebook.value("w.tolist()") == [0, 20, 10]


def test_an_object_that_becomes_unpicklable_leaves_its_aliases_as_they_were(notebook):
    notebook.run("import threading, types\nmodel = old = types.SimpleNamespace(parts={'a': 1})")
    notebook.run("%%step\nmodel.parts['a'] = threading.Lock()")
    assert notebook.value("type(model).__name__, old.parts") == ("Handle", {"a": 1})
    assert notebook.run("%%step\nmodel.parts['a'].locked()").result == "False"
    assert "no data" in notebook.attempt("model.fetch()").evalue


@pytest.mark.parametrize("use", ["print('ran'); lock.locked()", "for _ in [1]: lock.locked()"])
def test_an_unpicklable_variable_is_named(notebook, use):
    notebook.run("import threading; lock = threading.Lock()")
    cell = notebook.attempt(f"%%step\n{use}")
    assert cell.ename == "PicklingError" and "'lock'" in cell.evalue and not cell.stdout


def test_a_value_that_the_notebook_cannot_load_stays_and_spoils_nothing(notebook):
    notebook.run(
        "import os, numpy as np\nhome = os.getpid(); seen = []; a = np.zeros(2)\n"
        "def load(pid):\n  if os.getpid() == pid: raise OSError('not here')\n"
        "class Fussy:\n  def __reduce__(self): return load, (home,)"
    )
    notebook.run("%%step\nseen.append(1); a += 1; fussy = Fussy(); fine = 2")
    assert notebook.value("seen, a.tolist(), fine") == ([1], [1, 1], 2)
    assert "not here" in notebook.attempt("fussy.x").evalue
    notebook.run("%%step --background\nseen.append(2); a += 1; second = Fussy()")
    assert "'second'" in (cell := notebook.attempt("%wait")).text + str(cell.evalue)
    assert notebook.value("seen, a.tolist()") == ([1], [1, 1])


def test_a_value_too_deep_for_pickle_stays(notebook):
    notebook.run("%%step\nchain = None\nfor _ in range(50_000): chain = [chain]")
    assert notebook.value("type(chain).__name__") == "Handle"
    assert notebook.run("%%step\nlen(chain)").result == "1"


def test_a_resident_that_cannot_be_copied_to_another_worker_is_named(notebook):
    notebook.run("%%step\nhome = (n for n in [1])")
    notebook.run("%%step --background\nspare = (n for n in [2])")
    notebook.run("%wait")
    cell = notebook.attempt("%%step\nnext(home), next(spare)")
    assert cell.ename == "PicklingError" and "spare lives in another worker" in cell.evalue
    assert notebook.run("%%step\nnext(spare)").result == "2"


def test_what_cannot_be_updated_in_place_is_rebound_and_told(notebook):
    notebook.run("it = alias = iter([1]); box = [it]")
    cell = notebook.run("%%step\nlist(box[0]);")
    assert "alias (" in cell.text and "in place" in cell.text
    assert notebook.value("list(alias), box[0] is it is alias") == ([], True)
