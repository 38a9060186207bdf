"""One kernel serves all of these, as importing TensorFlow is slow."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.harness.kernel import Kernel

pytestmark = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")

SOURCE = Path(__file__).with_name("tensorflow_cases.py")
CASES = [
    node.name
    for node in ast.parse(SOURCE.read_text()).body
    if isinstance(node, ast.FunctionDef) and [arg.arg for arg in node.args.args] == ["session"]
]

BEFORE_LOADING = f"""
import sys, warnings
from threading import Thread
sys.path.insert(0, {str(SOURCE.parents[3])!r})
import nbcancel, tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client.session import BaseSession
from tensorflow.python.ops import gen_dataset_ops
from tests.adapters.tensorflow import tensorflow_cases as cases

def hooked_places():
    return dict(vars(pywrap_tfe)), dict(vars(BaseSession)), gen_dataset_ops.pywrap_tfe

stock = hooked_places()
with tf.Graph().as_default():
    fifo = tf.compat.v1.FIFOQueue(10, tf.int32)
    take, put, sess = fifo.dequeue(), fifo.enqueue(37), tf.compat.v1.Session()
"""


@pytest.fixture(scope="module")
def tf_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("tensorflow"), load=False) as kernel:
        kernel.run(BEFORE_LOADING)
        kernel.run("%load_ext nbcancel")
        kernel.run("%config NbCancel.grace = 60")  # or a slow machine leaves a thread behind
        yield kernel


@pytest.mark.parametrize("case", CASES)
def test_case(tf_kernel, case):
    cell = tf_kernel.attempt(f"cases.run(cases.{case})")
    assert cell.status == "ok", cell.traceback


@pytest.mark.parametrize("call", ["sess.run(take)", "cases.train(cases.FOR_EVER)"])
def test_stop_reaches_what_was_made_before_loading(tf_kernel, call):
    for _ in range(2):
        cell = tf_kernel.start(
            f"work = cases.Work(lambda: {call})\n"
            "Thread(target=lambda: work.wait_until_stuck() or print('stuck')).start()\n"
            "work()"
        )
        cell.wait_for("stuck")
        tf_kernel.stop()
        assert cell.wait().ename == "Cancelled"
        tf_kernel.run("work.check()")
    tf_kernel.run("sess.run(put); assert sess.run(take) == 37")


def test_stop_reaches_a_function_in_a_worker_and_keeps_its_variables(tf_kernel):
    tf_kernel.run(
        "%%step\nfrom tests.adapters.tensorflow import tensorflow_cases as there\n"
        "from tests.adapters import ways\n"
        "there.weights.assign(5.0);"
    )
    cell = tf_kernel.start("%%step\nways.announce_when_stuck('stuck'); there.train(there.FOR_EVER)")
    cell.wait_for("stuck")
    tf_kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert tf_kernel.run("%%step\nprint(float(there.train(1)))").stdout == "5.0\n"


def test_unloading_removes_the_hooks_and_missing_names_warn_once(tf_kernel):
    tf_kernel.run("%unload_ext nbcancel")
    try:
        assert tf_kernel.value("hooked_places() == stock")
        cell = tf_kernel.run(
            "warnings.simplefilter('always')\n"
            "saved = vars(pywrap_tfe).pop('TFE_Py_ExecuteCancelable')\n"
            "for _ in range(2):\n"
            "    with nbcancel.Session() as session:\n"
            "        print(float(session.run(cases.train, tf.constant(1))))\n"
            "pywrap_tfe.TFE_Py_ExecuteCancelable = saved"
        )
        assert cell.stdout.split() == ["3.0", "3.0"]
        assert cell.stderr.count("Stop cannot reach into tensorflow") == 1
    finally:
        tf_kernel.run("%load_ext nbcancel")
