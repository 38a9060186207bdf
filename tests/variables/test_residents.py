"""Values that stay in the worker, and variables that cannot leave the notebook."""

from importlib.util import find_spec

import pytest

LIVE = "__import__('nbcancel.adapters.runtimes', fromlist=['']).live_runtimes()"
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


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_jax_values_stay_and_start_nothing_in_the_kernel(kernel):
    kernel.run("scale = 2.0")
    kernel.run(
        "%%step\nimport jax, jax.numpy as jnp\n"
        "params = {'w': jnp.ones(3), 'n': 1}; key = jax.random.key(0); loss = params['w'].sum()\n"
        "f = jax.jit(lambda x: x * scale)"
    )
    assert "float32[3]" in kernel.run("params['w']").result
    assert "3.0" in kernel.run("loss").result
    kernel.run("%%step\nparams['w'] = f(params['w'])")
    assert kernel.value("params['w'].fetch().tolist(), key.fetch().shape") == ([2, 2, 2], (2,))
    kernel.run("%%step --background\nspare = jnp.ones(3)")
    kernel.run("%wait")
    assert kernel.run("%%step\nfloat((params['w'] + spare).sum())").result == "9.0"
    kernel.run("import nbcancel; run = nbcancel.get_session().run")
    kernel.run("twice = run(lambda w: [w * 2, 1], params['w'], device='cpu')")
    assert kernel.value("twice[0].fetch().tolist(), twice[1]") == ([4, 4, 4], 1)
    assert kernel.value(LIVE) == []
    assert kernel.run(f"%%step\n{LIVE}").result == "['JAX']"
    kernel.run("here = jnp.arange(2)")
    kernel.run("%%step\ntotal = int(here.sum())")
    assert kernel.value(f"total, isinstance(here, jax.Array), {LIVE}") == (1, True, ["JAX"])


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_a_deep_reset_that_is_declined_leaves_the_notebooks_functions_picklable(kernel):
    kernel.run("import jax, pickle; params = jax.numpy.ones(2); rows = (n for n in [1])")
    kernel.run("def loss(): pass")
    assert "add --yes" in kernel.attempt("%reset_devices --deep", allow_stdin=False).stderr
    assert kernel.value("pickle.loads(pickle.dumps(loss)) is loss")


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_tensorflow_and_keras_values_stay_and_start_nothing_in_the_kernel(kernel):
    kernel.run("import numpy as np; X = np.ones((4, 2), 'f')")
    # TensorFlow is imported twice, there and here, which takes long on a busy machine.
    assert kernel.start("%%step\nimport tensorflow as tf, keras").wait(180).status == "ok"
    kernel.run(
        "%%step\n"
        "v = tf.Variable([1.0]); dtype = v.dtype; data = tf.data.Dataset.range(3)\n"
        "@tf.function\ndef bump(): v.assign_add([1.0])\n"
        "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse'); history = model.fit(X, X[:, 0], verbose=0)"
    )
    kernel.run("%%step\nbump(); guess = model.predict(X, verbose=0); n = len(list(data))")
    assert kernel.value("v.fetch().tolist(), guess.shape, n, dtype.name") == (
        [2.0],
        (4, 1),
        3,
        "float32",
    )
    assert kernel.value("[w.shape for w in model.fetch()], list(history.fetch())") == (
        [(2, 1), (1,)],
        ["loss"],
    )
    assert "Error" in kernel.attempt("%%step\ntf.ones(2) + tf.ones(3)").ename
    assert kernel.value(LIVE) == []
    assert kernel.run(f"%%step\n{LIVE}").result == "['TensorFlow']"
    kernel.run("tf.compat.v1.Session().close()")
    assert kernel.value(LIVE) == ["TensorFlow"]


@pytest.mark.skipif(not find_spec("polars"), reason="needs Polars")
def test_polars_is_live_once_it_has_run(kernel):
    kernel.run("%%step\nimport polars as pl; df = pl.DataFrame({'a': [2, 1]}).sort('a')")
    assert kernel.value(LIVE) == []
    kernel.run("df.lazy().group_by('a').len().collect()")
    assert kernel.value(LIVE) == ["Polars"]
