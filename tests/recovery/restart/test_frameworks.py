"""A copy of the kernel cannot run these libraries, so a force restarts the interpreter, as a reset
does. Their values come back whole."""

from types import SimpleNamespace

import pytest

from tests.harness.recoveries import needs
from tests.harness.shared import shared_kernel
from tests.harness.stuck import force

LIVE = "__import__('nbcancel.adapters.runtimes', fromlist=['']).live_runtimes()"
DEEP_RESET = "%reset_devices --deep --yes"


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
        assert "uses JAX" in force(kernel, stuck="loop(1.0).block_until_ready()").stdout
        assert kernel.value("float(loop(3.0) + params.sum())") == 9.0

    def test_the_variables_are_those_from_before_the_cell(self, kernel):
        assert "as they were before it" in force(kernel, "params = None").stdout
        assert kernel.value("float(loop(3.0) + params.sum())") == 9.0


@needs("polars")
def test_polars_restarts_a_kernel_that_has_rolled_back_before(kernel):
    force(kernel)
    kernel.run("import polars as pl; df = pl.DataFrame({'k': [1, 1]}); df.group_by('k').len()")
    assert "uses Polars" in force(kernel).stdout
    assert kernel.value("df.group_by('k').len()['len'][0]") == 2
    process = kernel.manager.provisioner.process
    kernel.manager.request_shutdown()
    assert process.wait(60) == 0


JAX = """
import dataclasses, multiprocessing as mp, psutil, jax, jax.numpy as jnp
jax.config.update('jax_num_cpu_devices', 2)
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    weights: dict
    key: object
    name: str = dataclasses.field(default='run', metadata={'static': True})
@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *items): self.items = items
    def tree_flatten(self): return self.items, None
    @classmethod
    def tree_unflatten(cls, _, items): return cls(*items)
@jax.jit
def step(state):
    key, noise = jax.random.split(state.key)
    return State(jax.tree.map(lambda w: w * rate + jax.random.normal(noise), state.weights), key)
@jax.custom_vjp
def clip(x): return x
clip.defvjp(lambda x: (x, None), lambda _, g: (g / 4,))
slope = jax.jit(jax.grad(clip))
def count(*_): return len(jax.tree.leaves(state))
def in_child(): assert count() == 3
def numbers(state): return jax.tree.map(lambda w: w.tolist(), jax.tree.leaves(step(state).weights))
rate, first = jnp.asarray(0.5), jnp.ones(2, 'bfloat16')
state = State({'a': first, 'b': Pair(jnp.arange(3.0))}, jax.random.key(0, impl='rbg'))
mesh = jax.sharding.Mesh(jax.devices(), 'x')
placed = jax.device_put(jnp.ones(2), jax.devices()[1])
split = jax.device_put(jnp.arange(4), jax.NamedSharding(mesh, jax.sharding.PartitionSpec('x')))
def describe():
    return repr([(jax.typeof(x), x.sharding, x.committed) for x in (rate, placed, split)])
unforeseen = {'a': jnp.ones(1), 'b': jnp.zeros(1)}
before = numbers(state), describe(), str(jax.tree.flatten_with_path(state)[0])
"""


@needs("jax")
def test_jaxs_values_come_back_from_a_reset_as_they_were(kernel):
    kernel.run(JAX)
    assert "Not kept" not in kernel.run("%reset_devices --deep").text
    assert kernel.value(f"split.fetch().tolist(), {LIVE}") == ([0, 1, 2, 3], [])
    kernel.run(
        "child = mp.get_context('fork').Process(target=in_child); child.start(); child.join()"
    )
    kernel.run("with mp.get_context('fork').Pool(1) as pool: counts = pool.map(count, [0])")
    assert kernel.value(f"child.exitcode, counts, {LIVE}") == (0, [3], [])
    assert kernel.value("psutil.Process() and [*map(count, [0])], float(slope(1.0))") == ([3], 0.25)
    now = "numbers(state), describe(), str(jax.tree.flatten_with_path(state)[0])"
    assert kernel.value(now) == kernel.value("before")
    assert kernel.value("state.weights['a'] is first")
    held = "vars(__import__('sys').modules['__MAIN__'.lower()])['UNFORESEEN'.lower()]"
    assert kernel.value(f"type({held}).__name__") == "NotLoaded"
    assert kernel.value(f"jax.tree.map(lambda w: w.item() + 1, {held})") == {"a": 2, "b": 1}


TORCH = """
import torch
from nbcancel.adapters.runtimes import Torch
Torch.holds = lambda self, value: isinstance(value, torch.Tensor)
del Torch
def train(model, optimizer):
    optimizer.zero_grad(); model(torch.randn(8, 4)).square().mean().backward(); optimizer.step()
    return [each.tolist() for each in model.parameters()]
def make():
    torch.manual_seed(0); model = torch.nn.Linear(4, 2)
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    return model, optimizer
expected = train(*make())
model, optimizer = make()
column, grad = model.weight.detach()[:, 1], model.weight.grad.tolist()
"""


@needs("torch")
def test_torchs_tensors_go_on_by_the_way_that_is_meant_for_a_gpu(kernel):
    """CPU tensors stand in for a GPU's."""
    kernel.run(TORCH)
    kernel.run(DEEP_RESET)
    assert kernel.value("[*model.fetch()], column.fetch().stride()") == (["weight", "bias"], (4,))
    assert kernel.value("model.weight.grad.tolist() == grad, train(model, optimizer)") == (
        True,
        kernel.value("expected"),
    )
    assert kernel.value("torch.equal(column, model.weight[:, 1])")


TENSORFLOW = """
import multiprocessing, sys, threading, numpy as np, tensorflow.compat.v1 as v1, tensorflow as tf
from tensorflow import keras
X = np.arange(64, dtype='f').reshape(16, 4) / 64
class Net(keras.Model):
    def __init__(self, encoder):
        super().__init__(); self.encoder, self.heads = encoder, [keras.layers.Dense(1)]
    def call(self, x, training=False): return self.heads[0](self.encoder(x, training=training))
def epoch(net): return net.fit(X, X[:, 0], batch_size=8, verbose=0).history['loss'][0]
def make():
    keras.utils.set_random_seed(1)
    x = given = keras.Input((4,))
    for layer in (keras.layers.Normalization(mean=0.5, variance=2.0), keras.layers.Dense(8),
                   keras.layers.Dropout(0.5)): x = layer(x)
    for _ in range(200): x = keras.layers.Identity()(x)
    net = Net(keras.Model(given, x))
    net.compile(keras.optimizers.AdamW(0.1), lambda true, guess: (true - guess[:, 0]) ** 2)
    epoch(net)
    return net
first = make(); expected = [epoch(first), epoch(first)]; del first
class Scale(tf.Module):
    def __init__(self):
        self.by, self.also = [tf.Variable(2.0)], ({'b': tf.Variable(1.0)},)
        self.noise = tf.random.Generator.from_seed(1)
    @tf.function
    def __call__(self, x=3.0): return x * self.by[0] + self.also[0]['b']
scale = Scale(); scale(); method = scale.__call__
twice = tf.function(lambda x: 2 * scale(x), input_signature=[tf.TensorSpec((), 'float32')])
noise = float(tf.random.Generator.from_seed(1).normal(()))
def descend(variable, by): by.apply_gradients([(variable * 2, variable)]); return float(variable)
point, adam = tf.Variable(1.0), keras.optimizers.Adam(0.1)
descended = [descend(point, adam) for _ in range(2)][1]
point, adam = tf.Variable(1.0), keras.optimizers.Adam(0.1); descend(point, adam)
manager = tf.train.CheckpointManager(tf.train.Checkpoint(point=point, adam=adam), 'saves', 2)
manager.save()
everyones = tf.random.get_global_generator(); everyones.reset_from_seed(1)
words = keras.layers.TextVectorization(vocabulary=['a', 'b'])
tensors = [tf.ragged.constant([[1], [2, 3]]), tf.sparse.from_dense([0, 1]), tf.constant('a')]
model = make(); optimizer, encoder = model.optimizer, model.encoder
run = {'model': model, 'data': X[2:], 'log': open('log', 'w')}
def one_thread(): tf.config.threading.set_inter_op_parallelism_threads(1)
def session():
    with v1.Graph().as_default(), v1.Session() as s: return int(s.run(v1.constant(30) + 7))
session()
"""
DOUBTFUL = """
rows = tf.data.Dataset.range(3)
noisy = tf.function(lambda: tf.random.normal((), seed=1)); noisy()
locked = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer='ones')])
locked.lock = threading.Lock()
"""
FORK = """
def in_child(): assert (session(), float(scale())) == (37, 7)
child = multiprocessing.get_context('fork').Process(target=in_child)
child.start(); child.join(); child.exitcode
"""


@needs("tensorflow")
@pytest.mark.timeout(400)
class TestTensorFlow:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, tmp_path_factory):
        """The cells of a notebook that is forced and then reset. Each import is slow."""
        with shared_kernel(tmp_path_factory) as kernel:
            assert kernel.start(TENSORFLOW).wait(180).status == "ok"
            force(kernel)
            yield SimpleNamespace(
                kernel=kernel,
                imported=kernel.value("'tensorflow' in sys.modules"),
                first=kernel.value("epoch(model)"),
                early_setting=kernel.attempt("one_thread()"),
                plain_reset=kernel.run("%reset_devices"),
                doubtful=kernel.run(f"state = __import__('random').getstate()\n{DOUBTFUL}"),
                deep_reset=kernel.run(f"__import__('random').setstate(state)\n{DEEP_RESET}"),
                fetched=kernel.value(
                    "[w.shape for w in model.fetch()], float(X.sum()), 'tensorflow' in sys.modules"
                ),
                late_setting=kernel.attempt("one_thread()"),
                fork=kernel.attempt(FORK),
                live=kernel.value(LIVE),
                second=kernel.value("epoch(model)"),
            )

    def test_a_cell_that_does_not_need_it_does_not_wait_for_it(self, seen):
        assert not seen.imported

    def test_training_goes_on_with_the_same_numbers(self, seen):
        assert [seen.first, seen.second] == seen.kernel.value("expected")

    def test_a_plain_reset_points_to_the_deep_one(self, seen):
        assert "--deep" in seen.plain_reset.text

    def test_a_deep_reset_lets_it_be_set_up_anew(self, seen):
        assert (seen.early_setting.ename, seen.late_setting.status) == ("RuntimeError", "ok")

    def test_a_forked_child_can_use_it_after_a_deep_reset(self, seen):
        assert (seen.fork.result, seen.live, seen.kernel.value("session()")) == ("0", [], 37)

    def test_weights_and_data_need_no_import(self, seen):
        assert seen.fetched == ([(4, 8), (8,), (8, 1), (1,)], 31.5, False)

    def test_aliases_hold(self, seen):
        assert seen.kernel.value(
            "optimizer is model.optimizer, encoder is model.encoder, run['model'] is model, "
            "type(model) is Net, np.shares_memory(run['data'], X), run['log'].write('a')"
        ) == (True, True, True, True, True, 1)

    def test_models_can_be_saved(self, seen):
        seen.kernel.run("encoder.save('e.keras'); tf.train.Checkpoint(m=model, s=scale).save('c')")
        assert seen.kernel.value(
            "bool((keras.models.load_model('e.keras')(X) == encoder(X))[0, 0])"
        )

    def test_modules_and_functions_work(self, seen):
        seen.kernel.run("scale.by[0].assign(3.0)")
        assert seen.kernel.value("[*map(float, (scale(), method(1.0), twice(1.0)))]") == [10, 4, 8]
        assert seen.kernel.value("float(scale.noise.normal(())) == noise")

    def test_a_loop_of_ones_own_goes_on(self, seen):
        assert seen.kernel.value("manager.save(), descend(point, adam) == descended") == (
            "saves/ckpt-2",
            True,
        )

    def test_the_global_generator_goes_on(self, seen):
        assert seen.kernel.value("float(tf.random.get_global_generator().normal(())) == noise")
        assert seen.kernel.value("tf.random.get_global_generator() is everyones")

    def test_tables_and_other_tensors_come_back(self, seen):
        assert seen.kernel.value("repr(tensors.fetch())") == (
            "[[[1], [2, 3]], array([0, 1], dtype=int32), b'a']"
        )
        assert seen.kernel.value("tensors[0].to_list(), words(['b a']).numpy().tolist()") == (
            [[1], [2, 3]],
            [[3, 2]],
        )

    def test_what_differs_is_named(self, seen):
        said = seen.deep_reset.stderr
        assert "rows (a tf.data pipeline" in said
        assert "noisy (the seeded random ops" in said
        assert "locked (copied by Keras" in said
        assert seen.kernel.value("float(locked(np.ones((1, 1)))[0, 0])") == 1
