import importlib.util

import pytest

from tests.harness.stuck import FREES_THE_GIL


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def test_without_a_snapshot_the_variables_move(each_kernel):
    kernel = each_kernel
    kernel.run("%config NbCancel.snapshot = 'off'\n%load_ext autoreload\n%steps")
    kernel.run(
        """import os, random, subprocess, threading, numpy as np, os.path as paths, xml.dom.minidom
os.mkdir('sub'); os.chdir('sub'); os.environ['CARRIED'] = 'yes'
class Mine:
    def scaled(self): return factor * 2
class Hangs:
    def __reduce__(self): lock = threading.Lock(); lock.acquire(); lock.acquire()
class FailsOnArrival:
    def __reduce__(self): return divmod, (1, 0)
hangs, fails, rows = Hangs(), FailsOnArrival(), (n for n in range(3))
healthy = [2]; fails.shared = healthy; pair = [fails, healthy]; last = [healthy]
factor = 1; mine = Mine(); array = np.arange(4); view = array[1:]; holder = {'a': array}
server = subprocess.Popen(['sleep', '600']).pid
random.seed(1); expected = random.random(); random.seed(1)"""
    )
    cell = kernel.start_stuck(f"bound = 1\n{FREES_THE_GIL}")
    queued = kernel.start("ran = True")
    kernel.stop()
    cell.wait_for("move to a fresh interpreter")
    kernel.stop_again()
    assert (cell.wait().ename, queued.wait().status) == ("Cancelled", "aborted")
    assert f"It was at line 3: {FREES_THE_GIL}" in cell.stderr
    assert "hangs (reading it did not end); rows (cannot pickle" in cell.stderr
    after = kernel.run("factor = 5; view[0] = 9")
    assert "fails, pair (lost: ZeroDivisionError" in after.stderr
    assert kernel.value("healthy, last, xml.dom.minidom.__name__") == (
        [2],
        [[2]],
        "xml.dom.minidom",
    )
    assert [each.replies[0]["execution_count"] for each in (cell, after)] == [4, 5]
    assert kernel.value("bound, mine.scaled(), isinstance(mine, Mine)") == (1, 10, True)
    assert kernel.value("holder['a'] is array, array.tolist()") == (True, [0, 9, 2, 3])
    assert kernel.value("paths.basename(os.getcwd()), os.environ['CARRIED']") == ("sub", "yes")
    assert kernel.value("random.random() == expected, os.kill(server, 0)") == (True, None)
    assert kernel.run("%autoreload 0\n%config NbCancel.snapshot").result == "'off'"
    again = kernel.start_stuck("while True: pass")
    kernel.click("Cancel all")
    assert again.wait().ename == "Cancelled"


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("os.environ['PYTHONHOME'] = '/nowhere'", "a fresh interpreter does not start"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, -1))", "File too large"),
    ],
)
def test_a_move_that_cannot_be_done_changes_nothing(kernel, sabotage, cause):
    kernel.run("import os, resource; big = bytes(10**6); rows = (n for n in range(3))")
    cell = kernel.attempt(f"{sabotage}\n%reset_devices --deep --yes")
    assert (cell.status, "nothing was reset" in cell.stderr) == ("error", True)
    assert cause in cell.stderr
    kernel.run("%config NbCancel.snapshot = 'off'\n%config NbCancel.grace = 0")
    cell = kernel.start(f"%%timeout 0.1\n{FREES_THE_GIL}").wait_for("left as it is")
    assert cause in cell.stderr
    assert not cell.ended


@needs("jax")
def test_jax_burns_on_until_it_is_forced(kernel, force):
    kernel.run(
        "import jax, jax.numpy as jnp; params = jnp.arange(4.0)\n"
        "loop = jax.jit(lambda x: jax.lax.while_loop(lambda v: v < 2, jnp.sin, x)); loop(3.0)"
    )
    cell = force(kernel, stuck="loop(1.0).block_until_ready()")
    assert "cannot run JAX" in cell.stderr
    assert kernel.value("float(loop(3.0) + params.sum())") == 9.0
    cell = force(kernel, "params = None")
    assert "rolled back" in cell.stderr
    assert kernel.value("float(loop(3.0) + params.sum())") == 9.0


@needs("polars")
def test_a_carry_after_a_resume(kernel, force):
    force(kernel)
    kernel.run("import polars as pl; df = pl.DataFrame({'k': [1, 1]}); df.group_by('k').len()")
    assert "cannot run Polars" in force(kernel).stderr
    assert kernel.value("df.group_by('k').len()['len'][0]") == 2
    process = kernel.manager.provisioner.process
    kernel.manager.request_shutdown()
    assert process.wait(60) == 0


@needs("tensorflow")
def test_tensorflow_is_carried_and_reset_deeply(kernel, force):
    kernel.run(
        "import multiprocessing, nbcancel, tensorflow as tf\n"
        "weights = tf.Variable([1.0, 2.0]); plain = [3]\n"
        "model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])\n"
        "answer = float(model(tf.ones((1, 1)))[0, 0])\n"
        "def one_thread(): tf.config.threading.set_intra_op_parallelism_threads(1)\n"
        "def session():\n"
        "    with tf.Graph().as_default(), tf.compat.v1.Session() as s: s.run(tf.constant(1) + 1)"
    )
    force(kernel, stuck=FREES_THE_GIL)
    assert kernel.value("float(model(tf.ones((1, 1)))[0, 0]) == answer")
    assert kernel.attempt("one_thread()").ename == "RuntimeError"
    assert "--deep" in kernel.run("%reset_devices").stdout
    cell = kernel.run("%reset_devices --deep\none_thread()\nplain")
    assert (cell.result, "host copies, for .fetch(): weights, model" in cell.stdout) == (
        "[3]",
        True,
    )
    assert kernel.value("weights.fetch().tolist(), len(model.fetch())") == ([1, 2], 2)
    assert "weights.fetch()" in kernel.attempt("weights + 1").evalue
    assert kernel.value("nbcancel.get_session().reset_devices().not_reset") == []
    kernel.run("child = multiprocessing.get_context('fork').Process(target=session)")
    assert kernel.value("child.start(), child.join(), child.exitcode")[2] == 0


def test_a_deep_reset_asks_before_it_loses_anything(each_kernel):
    kernel = each_kernel
    kernel.run(
        "import nbcancel, sys; sys.mine = True; rows = (n for n in range(3)); kept = 1\n"
        "@nbcancel.on_reset\ndef note(): open('resets', 'a').write('x')"
    )
    kernel.run("%%step --setup\nimport sys; sys.prepared = True")
    cell = kernel.attempt("%reset_devices --deep", allow_stdin=False)
    assert ("cannot keep: rows" in cell.stdout, "add --yes" in cell.stderr) == (True, True)
    assert "line of its own" in kernel.attempt("if True:\n    %reset_devices --deep").stderr
    kernel.answers += ["n", "y"]
    assert kernel.attempt("%reset_devices --deep").ename == "Cancelled"
    assert kernel.value("next(rows)") == 0
    cell, queued = (
        kernel.start("%reset_devices --deep"),
        kernel.start("kept, sys.mine"),
    )
    assert (cell.wait().status, queued.wait().result) == ("ok", "(1, True)")
    assert "Lost: rows" in cell.stdout
    assert kernel.run("%%step\nsys.prepared").result == "True"
    kernel.run("%reset_devices")
    assert (kernel.folder / "resets").read_text() == "xx"


@needs("jax")
def test_the_reset_button_offers_the_deep_reset(kernel):
    kernel.run("import jax.numpy as jnp; params = jnp.ones(2); rows = (n for n in [1])\n%steps")
    kernel.click("Reset devices")
    kernel.click("Deep reset")
    kernel.wait_until(lambda: "cannot keep: rows" in kernel.widget_text(), "the list of losses")
    kernel.click("Confirm reset")
    kernel.wait_until(lambda: "JAX will start afresh" in kernel.widget_text(), "the report")
    assert kernel.value("params.fetch().tolist()") == [1, 1]


def test_elsewhere_the_user_is_pointed_to_step(start_kernel):
    kernel = start_kernel(env={"NBCANCEL_PORTABLE": "1"})
    assert "under %%step" in kernel.attempt("%reset_devices --deep").stderr
    cell = kernel.start_stuck(FREES_THE_GIL)
    kernel.stop()
    cell.wait_for("under %%step it always can")
