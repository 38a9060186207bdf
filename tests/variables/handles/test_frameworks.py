"""A framework's values stay in the worker, and start no runtime in the kernel.

Imports are slow, so each class shares a kernel. One of its tests starts a runtime there, after
checking that those before it have not. The others pass either way.
"""

from importlib.util import find_spec

import pytest

from tests.harness.kernel import Kernel

LIVE = "__import__('nbcancel.adapters.runtimes', fromlist=['']).live_runtimes()"


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
class TestJax:
    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, tmp_path_factory):
        with Kernel(tmp_path_factory.mktemp("jax")) as kernel:
            kernel.run("scale = 2.0")
            kernel.run(
                "%%step\nimport jax, jax.numpy as jnp\n"
                "params = {'w': jnp.ones(3), 'n': 1}; loss = params['w'].sum()\n"
                "key = jax.random.key(0); f = jax.jit(lambda x: x * scale)"
            )
            yield kernel

    def test_a_handle_describes_its_array(self, kernel):
        assert "float32[3]" in kernel.run("params['w']").result
        assert "3.0" in kernel.run("loss").result

    def test_a_jitted_function_gets_the_notebooks_globals(self, kernel):
        kernel.run("%%step\nparams['scaled'] = f(params['w'])")
        assert kernel.value("params['scaled'].fetch().tolist()") == [2, 2, 2]

    def test_a_random_key_is_fetched_as_its_numbers(self, kernel):
        assert kernel.value("key.fetch().shape") == (2,)

    def test_an_array_is_copied_from_another_worker(self, kernel):
        kernel.run("%%step --background\nspare = jnp.ones(3)")
        kernel.run("%wait")
        assert kernel.run("%%step\nfloat((params['w'] + spare).sum())").result == "6.0"

    def test_a_call_takes_and_returns_handles(self, kernel):
        kernel.run("import nbcancel; run = nbcancel.get_session().run")
        kernel.run("twice = run(lambda w: [w * 2, 1], params['w'], device='cpu')")
        assert kernel.value("twice[0].fetch().tolist(), twice[1]") == ([2, 2, 2], 1)

    def test_the_worker_has_the_runtime(self, kernel):
        assert kernel.run(f"%%step\n{LIVE}").result == "['JAX']"

    def test_the_kernels_own_array_is_sent_and_stays_an_array(self, kernel):
        assert kernel.value(LIVE) == []
        kernel.run("here = jnp.arange(2)")
        kernel.run("%%step\ntotal = int(here.sum())")
        assert kernel.value(f"total, isinstance(here, jax.Array), {LIVE}") == (1, True, ["JAX"])


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
class TestTensorFlow:
    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, tmp_path_factory):
        with Kernel(tmp_path_factory.mktemp("tensorflow")) as kernel:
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
            yield kernel

    def test_a_traced_function_changes_its_variable(self, kernel):
        kernel.run("%%step\nbump()")
        assert kernel.value("v.fetch().tolist()") == [2.0]

    def test_host_data_comes_back(self, kernel):
        kernel.run("%%step\nguess = model.predict(X, verbose=0); n = len(list(data))")
        assert kernel.value("guess.shape, n, dtype.name") == ((4, 1), 3, "float32")

    def test_a_models_weights_and_history_are_fetched(self, kernel):
        assert kernel.value("[w.shape for w in model.fetch()]") == [(2, 1), (1,)]
        assert kernel.value("list(history.fetch())") == ["loss"]

    def test_an_error_comes_back(self, kernel):
        assert "Error" in kernel.attempt("%%step\ntf.ones(2) + tf.ones(3)").ename

    def test_the_worker_has_the_runtime(self, kernel):
        assert kernel.run(f"%%step\n{LIVE}").result == "['TensorFlow']"

    def test_a_session_starts_the_runtime_in_the_kernel(self, kernel):
        assert kernel.value(LIVE) == []
        kernel.run("tf.compat.v1.Session().close()")
        assert kernel.value(LIVE) == ["TensorFlow"]


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_a_deep_reset_that_is_declined_leaves_the_notebooks_functions_picklable(kernel):
    kernel.run("import jax, pickle; params = jax.numpy.ones(2); rows = (n for n in [1])")
    kernel.run("def loss(): pass")
    assert "add --yes" in kernel.attempt("%reset_devices --deep", allow_stdin=False).stderr
    assert kernel.value("pickle.loads(pickle.dumps(loss)) is loss")


@pytest.mark.skipif(not find_spec("polars"), reason="needs Polars")
def test_polars_is_live_once_it_has_run(kernel):
    kernel.run("%%step\nimport polars as pl; df = pl.DataFrame({'a': [2, 1]}).sort('a')")
    assert kernel.value(LIVE) == []
    kernel.run("df.lazy().group_by('a').len().collect()")
    assert kernel.value(LIVE) == ["Polars"]
