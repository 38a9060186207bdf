"""A copy of the kernel cannot run these libraries, so a force restarts the interpreter."""

import importlib.util
from types import SimpleNamespace

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL, force


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@needs("jax")
class TestJax:
    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, tmp_path_factory):
        with shared_kernel(tmp_path_factory) as kernel:
            kernel.run(
                "import jax, jax.numpy as jnp; params = jnp.arange(4.0)\n"
                "loop = jax.jit(lambda x: jax.lax.while_loop(lambda v: v < 2, jnp.sin, x))\n"
                "loop(3.0)"
            )
            yield kernel

    def test_it_burns_on_until_it_is_forced(self, kernel):
        assert "cannot run JAX" in force(kernel, stuck="loop(1.0).block_until_ready()").stderr
        assert kernel.value("float(loop(3.0) + params.sum())") == 9.0

    def test_the_variables_are_those_from_before_the_cell(self, kernel):
        assert "rolled back" in force(kernel, "params = None").stderr
        assert kernel.value("float(loop(3.0) + params.sum())") == 9.0


@needs("polars")
def test_polars_restarts_a_kernel_that_has_rolled_back_before(kernel):
    force(kernel)
    kernel.run("import polars as pl; df = pl.DataFrame({'k': [1, 1]}); df.group_by('k').len()")
    assert "cannot run Polars" in force(kernel).stderr
    assert kernel.value("df.group_by('k').len()['len'][0]") == 2
    process = kernel.manager.provisioner.process
    kernel.manager.request_shutdown()
    assert process.wait(60) == 0


TENSORFLOW = """
import multiprocessing, nbcancel, tensorflow as tf
weights = tf.Variable([1.0, 2.0]); plain = [3]
model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
answer = float(model(tf.ones((1, 1)))[0, 0])
def one_thread(): tf.config.threading.set_intra_op_parallelism_threads(1)
def session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as s: s.run(tf.constant(1) + 1)
"""


@needs("tensorflow")
class TestTensorFlow:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, tmp_path_factory):
        """The cells of a notebook that is forced and then reset deeply. Each import is slow."""
        with shared_kernel(tmp_path_factory) as kernel:
            kernel.run(TENSORFLOW)
            force(kernel, stuck=FREES_THE_GIL)
            yield SimpleNamespace(
                kernel=kernel,
                same_answer=kernel.attempt("float(model(tf.ones((1, 1)))[0, 0]) == answer"),
                early_setting=kernel.attempt("one_thread()"),
                plain_reset=kernel.run("%reset_devices"),
                deep_reset=kernel.attempt("%reset_devices --deep\none_thread()\nplain"),
                not_reset=kernel.value("nbcancel.get_session().reset_devices().not_reset"),
            )

    def test_a_model_comes_through_a_force(self, seen):
        assert seen.same_answer.result == "True"

    def test_a_plain_reset_points_to_the_deep_one(self, seen):
        assert "--deep" in seen.plain_reset.stdout

    def test_a_deep_reset_lets_it_be_set_up_anew(self, seen):
        assert (seen.early_setting.ename, seen.deep_reset.result) == ("RuntimeError", "[3]")

    def test_a_deep_reset_leaves_nothing_to_reset(self, seen):
        assert seen.not_reset == []

    def test_a_deep_reset_keeps_host_copies(self, seen):
        assert "host copies, for .fetch(): weights, model" in seen.deep_reset.stdout
        assert seen.kernel.value("weights.fetch().tolist(), len(model.fetch())") == ([1, 2], 2)

    def test_a_host_copy_says_how_to_use_it(self, seen):
        assert "weights.fetch()" in seen.kernel.attempt("weights + 1").evalue

    def test_a_forked_child_can_use_it_after_a_deep_reset(self, seen):
        seen.kernel.run("child = multiprocessing.get_context('fork').Process(target=session)")
        assert seen.kernel.value("child.start(), child.join(), child.exitcode")[2] == 0
