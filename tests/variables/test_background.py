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


def test_a_value_that_both_changed_in_place_is_kept(notebook, race):
    race(
        "a = np.zeros(3); d = {'k': []}; inner = d['k']; free = []",
        "a[0] = 1; d['k'].append(1); inner; free.append(1); view = a[:2]",
        "a[2] = 7; d['mine'] = 1",
    )
    assert notebook.value("a.tolist(), d, free") == ([0, 0, 7], {"k": [], "mine": 1}, [1])
    notebook.run(f"kept = {WITHHELD}")
    assert notebook.value("kept['a'].tolist(), kept['d'], view.tolist()") == (
        [1, 0, 0],
        {"k": [1]},
        [1, 0],
    )


def test_background_steps_draw_their_own_numbers(notebook):
    notebook.run("import random, numpy as np; random.seed(0); np.random.seed(0)")
    for name in "ab":
        notebook.run(f"%%step --background\n{name} = random.random(), np.random.rand()")
    notebook.run("%wait")
    notebook.run("c = random.random(), np.random.rand()")
    a, b, c = notebook.value("a, b, c")
    assert len({*a, *b, *c}) == 6
    assert c == notebook.value("random.Random(0).random(), np.random.RandomState(0).rand()")
