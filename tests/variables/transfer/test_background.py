"""A background step never overwrites what the user has rebound or changed since it began."""

import pytest

GATE = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
STEPS = "reversed(__import__('nbcancel').get_session().steps)"
WITHHELD = f"next(step for step in {STEPS} if step.name == 'bg').withheld"


@pytest.fixture
def race(notebook):
    def run(before, step, meanwhile):
        (notebook.folder / "go").unlink(missing_ok=True)
        notebook.run(f"import numpy as np\n{before}")
        notebook.run(f"%%step --background --name bg\n{GATE}{step}")
        notebook.run(meanwhile)
        (notebook.folder / "go").touch()
        return notebook.run("%wait")

    return run


def test_inputs_are_taken_at_the_start(notebook, race):
    race("a = np.ones(500_000); b = [1]", "total = int(a.sum()) + len(b)", "a[:] = 0; b.clear()")
    assert notebook.value("total, int(a.sum()), b") == (500_001, 0, [])


def test_untouched_variables_are_changed_in_place(notebook, race):
    race("a = np.ones(2); v = a[1:]; b = c = []; d = 1", "a += 1; b.append(1); del d", "e = 1")
    assert notebook.value("v.tolist(), c, 'd' in dir()") == ([2], [1], False)


def test_rebound_and_changed_names_are_kept(notebook, race):
    race(
        "x = 0; y = []; gone = 0; old = []",
        "x = y = z = new = 'step'; del gone; old.append(1)",
        "x = 'mine'; y.append(1); new = 'mine'; gone = 1; old = 'mine'",
    )
    assert notebook.value("x, y, z, new, gone, old") == ("mine", [1], "step", "mine", 1, "mine")
    assert notebook.value(WITHHELD) == {"x": "step", "y": "step", "new": "step", "old": [1]}


def test_a_value_in_which_both_changed_one_part_is_kept(notebook, race):
    race(
        "a = np.zeros(3); d = {'k': []}; inner = d['k']; free = []",
        "a[:2] = 1; d['k'].append(1); inner; free.append(1); view = a[:2]",
        "a[1] = 7; d['k'] = 'mine'",
    )
    assert notebook.value("a.tolist(), d, inner, free") == ([0, 7, 0], {"k": "mine"}, [], [1])
    notebook.run(f"kept = {WITHHELD}")
    assert notebook.value("kept['a'].tolist(), kept['d'], view.tolist()") == (
        [1, 1, 0],
        {"k": [1]},
        [1, 1],
    )


@pytest.mark.parametrize(
    ("before", "step", "meanwhile", "expression", "expected"),
    [
        ("x = {'o': 0}", "x['a'] = 1; del x['o']", "x['b'] = 2", "x", {"a": 1, "b": 2}),
        ("x = {'k': []}", "x['k'].append(1)", "x['b'] = 2", "x", {"k": [1], "b": 2}),
        ("x = [0, 0]", "x[0] = 1; x += [3]", "x[1] = 2; x += [4]", "x", [1, 2, 4, 3]),
        ("x = {0}", "x.add(1)", "x.discard(0); x.add(2)", "x", {1, 2}),
        ("class C: pass\nx = C()", "x.a = 1", "x.b = 2", "vars(x)", {"a": 1, "b": 2}),
        ("x = np.zeros(3)", "x[0] = 0.1", "x[2] = 7", "x.tolist()", [0.1, 0, 7]),
        (
            "import pandas as pd; x = pd.DataFrame({'k': [1]})",
            "x['a'] = x.k + 1",
            "x['b'] = 3",
            "x.to_dict('list')",
            {"k": [1], "a": [2], "b": [3]},
        ),
    ],
)
def test_changes_to_different_parts_merge(
    notebook, race, before, step, meanwhile, expression, expected
):
    assert race(f"{before}\nalias = x", step, meanwhile).stderr == ""
    assert notebook.value(f"{expression}, alias is x") == (expected, True)


@pytest.mark.parametrize(
    ("step", "meanwhile"),
    [
        ("x['n'] += 1", "x['n'] += 1"),
        ("x['k'] = x['k'] + [1]", "x['k'].append(2)"),
        ("x['k'].append(1)", "x['k'].clear()"),
        ("x['a'][0] = 0.5", "x['a'][0] = 1 + 2**-50"),
    ],
)
def test_changes_that_clash_are_told(notebook, race, step, meanwhile):
    before = "x = {'n': 0, 'k': [0], 'a': np.ones(1)}"
    told = race(before, step, f"{meanwhile}; mine = repr(x)").stderr
    assert told.startswith("nbcancel: Your x was not replaced") and "Run %take " in told
    assert notebook.value("repr(x) == mine")


def test_two_steps_fill_one_dict_and_share_a_loop_variable(notebook):
    (notebook.folder / "go").unlink(missing_ok=True)
    notebook.run("results = {}")
    for name, count in (("a", 2), ("b", 3)):
        notebook.run(f"%%step --background\n{GATE}for i in range({count}): results[{name!r}] = i")
    (notebook.folder / "go").touch()
    assert notebook.run("%wait").stderr == ""
    assert notebook.value("results") == {"a": 1, "b": 2}


def test_a_cancelled_steps_values_give_way_to_a_finished_steps(notebook):
    for name in ("go", "began"):
        (notebook.folder / name).unlink(missing_ok=True)
    notebook.run("import numpy as np; results = {}; weights = np.zeros(2)")
    notebook.run(
        "%%step --background --name partial\nscore = results['k'] = results['p'] = weights[:] = 1\n"
        f"open('began', 'w').close()\n{GATE}"
    )
    notebook.run(f"%%step --background\n{GATE}score = results['k'] = weights[:] = 2")
    notebook.wait_until((notebook.folder / "began").exists)
    notebook.run("%cancel partial")
    notebook.wait_until(lambda: notebook.value("'score' in dir()"))
    (notebook.folder / "go").touch()
    assert notebook.run("%wait").stderr == ""
    assert notebook.value("score, results, weights.tolist()") == (2, {"k": 2, "p": 1}, [2, 2])


def test_steps_and_maps_follow_the_seed_and_differ_from_each_other(notebook):
    pytest.importorskip("torch")
    notebook.run(
        "import nbcancel, random, torch, numpy as np\n"
        "draw = lambda _=0: (random.random(), np.random.rand(), torch.rand(1).item(), rng.random())"
    )

    def numbers(seed):
        notebook.run(
            f"random.seed({seed}); np.random.seed({seed}); torch.manual_seed({seed})\n"
            f"rng = np.random.default_rng({seed}); vars().pop('a', 0), vars().pop('b', 0)"
        )
        told = [notebook.run(f"%%step --background\n{name} = draw()").stderr for name in "ab"]
        assert "nbcancel" not in "".join([*told, notebook.run("%wait").stderr])
        drawn = notebook.value("a, b, *nbcancel.get_session().map(draw, range(20)), draw()")
        return [number for each in drawn for number in each]

    first, again, other = numbers(0), numbers(0), numbers(1)
    assert first == again
    assert len({*first, *other}) == 2 * len(first)


def test_background_steps_cost_the_notebook_no_number(notebook):
    pytest.importorskip("torch")
    notebook.run(
        "import random, torch, numpy as np; random.seed(0); np.random.seed(0); torch.manual_seed(0)"
    )
    for name in "ab":
        notebook.run(f"%%step --background\n{name} = random.random(), np.random.rand()")
    notebook.run("%wait")
    assert len({*notebook.value("*a, *b")}) == 4
    # More than one round of each generator, as the count of steps is kept in its state.
    draw = "random.randbytes(3000), np.random.rand(700).tolist(), torch.rand(700).tolist()"
    drawn = notebook.value(draw)
    notebook.run("random.seed(0); np.random.seed(0); torch.manual_seed(0)")
    assert drawn == notebook.value(draw)
