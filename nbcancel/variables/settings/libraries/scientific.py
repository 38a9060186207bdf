"""The settings of NumPy, pandas, Polars, scikit-learn, matplotlib and the frameworks.

Some of PyTorch's, JAX's, TensorFlow's and Keras' have no public getter, or one that starts the
runtime or fixes a default. The private names that stand in for those are all here; a setting whose
name is missing is left out.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from nbcancel.variables.modules import paths
from nbcancel.variables.modules.origins import was_written_by_user

from .library import Library, Reach, of_functions

# Which devices a worker uses is up to the device that it serves.
_JAX_PLACEMENT = re.compile(r"platform|visible_devices|default_device|backend")
_placement_in = functools.cache(_JAX_PLACEMENT.search)
_KERAS_STATE = ("dtype_policy", "interactive_logging", "safe_mode_saving", "object_name_uids")
_CUDNN = ("enabled", "benchmark", "deterministic")


def _read_numpy(numpy: Any) -> dict[str, Any]:
    return {**numpy.get_printoptions(), "errors": numpy.geterr(), "errcall": numpy.geterrcall()}


def _write_numpy(numpy: Any, key: str, value: Any) -> None:
    if key == "errors":
        numpy.seterr(**value)
    elif key == "errcall":
        numpy.seterrcall(value)
    else:  # each call resets the formatter, unless it is given again
        numpy.set_printoptions(**{**numpy.get_printoptions(), key: value})


def _read_pandas(pandas: Any) -> dict[str, Any]:
    def flat(prefix: str, options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in options.items():
            if type(value) is dict:
                yield from flat(f"{prefix}{name}.", value)
            else:
                yield prefix + name, value

    # The dict behind `pd.options`. Reading each by name would warn of the deprecated ones.
    return dict(flat("", vars(pandas.options)["d"]))


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Reading "backend" the usual way would choose one.
    return {k: v for k, v in dict.items(matplotlib.rcParams) if k not in ("backend", "interactive")}


def _read_torch(torch: Any) -> dict[str, Any]:
    found = {f"cudnn.{name}": getattr(torch.backends.cudnn, name) for name in _CUDNN}
    found["deterministic_algorithms"] = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    if (options := paths.get(torch, ("_tensor_str", "PRINT_OPTS"))) is not paths.ABSENT:
        found["printoptions"] = tuple(vars(options).items())
    return found


def _write_torch(torch: Any, key: str, value: Any) -> None:
    if key == "deterministic_algorithms":
        torch.use_deterministic_algorithms(value[0], warn_only=value[1])
    elif key == "printoptions":
        torch.set_printoptions(**dict(value))
    else:
        setattr(torch.backends.cudnn, key.removeprefix("cudnn."), value)


def _read_torch_device(torch: Any) -> dict[str, Any]:
    device = paths.get(torch, ("_GLOBAL_DEVICE_CONTEXT", "device_context", "device"))
    return {"default": None if device is paths.ABSENT else str(device)}


def _of_jax(placement: bool, reach: Reach) -> Library:
    def read(jax: Any) -> dict[str, Any]:
        return {k: v for k, v in jax.config.values.items() if bool(_placement_in(k)) == placement}

    def write(jax: Any, key: str, value: Any) -> None:
        if key in jax.config.values:  # some are added by modules that may never be imported here
            jax.config.update(key, value)

    return Library("jax", read, write, reach)


def _read_tensorflow(tf: Any) -> dict[str, Any]:
    found = {"eager_execution": tf.executing_eagerly()}
    config = sys.modules.get("tensorflow.python.framework.config")
    if hasattr(config, "is_op_determinism_enabled"):
        found["op_determinism"] = config.is_op_determinism_enabled()  # type: ignore[union-attr]
    return found


def _write_tensorflow(tf: Any, key: str, on: bool) -> None:
    config = "tensorflow.python.framework.config"
    owner = tf.compat.v1 if key == "eager_execution" else sys.modules[config]
    getattr(owner, f"{'enable' if on else 'disable'}_{key}")()


def tensorflow_context() -> Any:
    """It holds ``tf.random``'s seed, as ``_seed``, and the generator of each op's, as ``_rng``."""
    module = sys.modules.get("tensorflow.python.eager.context")
    return getattr(module, "context_safe", lambda: None)()


def keras_state() -> dict[str, Any]:
    """What Keras keeps for this thread."""
    module = sys.modules.get("keras.src.backend.common.global_state")
    tracker = getattr(module, "GLOBAL_STATE_TRACKER", None)
    return {} if tracker is None else vars(tracker)


def _write_keras_state(keras: Any, key: str, value: Any) -> None:
    keras_state()[key] = None if value is paths.ABSENT else value


def _read_custom_objects(keras: Any) -> dict[str, Any]:
    registered = keras.utils.get_custom_objects()
    return {name: value for name, value in registered.items() if was_written_by_user(value)}


def _write_custom_object(keras: Any, name: str, value: Any) -> None:
    if value is paths.ABSENT:
        keras.utils.get_custom_objects().pop(name, None)
    else:
        package, _, name_in_it = name.rpartition(">")
        keras.utils.get_custom_objects()[name] = value
        if package:
            keras.utils.register_keras_serializable(package, name_in_it)(value)


LIBRARIES = {
    "numpy": Library("numpy", _read_numpy, _write_numpy, is_per_thread=True),
    "pandas": Library("pandas", _read_pandas, lambda pd, key, value: pd.set_option(key, value)),
    "polars": of_functions("polars", Config=("Config.save", "Config.load")),
    "sklearn": Library(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, key, value: sklearn.set_config(**{key: value}),
        is_per_thread=True,
    ),
    "matplotlib": Library(
        "matplotlib", _read_matplotlib, lambda mpl, key, value: mpl.rcParams.update({key: value})
    ),
    "torch": of_functions("torch", default_dtype="set_default_dtype"),
    "torch matmul": of_functions("torch", precision="set_float32_matmul_precision"),
    "torch option": Library("torch", _read_torch, _write_torch),
    "torch autograd": of_functions(
        "torch",
        is_per_thread=True,
        grad_enabled=("is_grad_enabled", "set_grad_enabled"),
        anomaly_enabled=("is_anomaly_enabled", "set_anomaly_enabled"),
    ),
    "torch device": Library(
        "torch",
        _read_torch_device,
        lambda torch, _, value: torch.set_default_device(value),
        is_per_thread=True,
    ),
    # A worker's threads are its share of the cores.
    "torch threads": of_functions(
        "torch", Reach.RESTART, is_per_thread=True, count="set_num_threads"
    ),
    "jax": _of_jax(False, Reach.FAR),
    "jax placement": _of_jax(True, Reach.RESTART),
    "tensorflow": Library("tensorflow", _read_tensorflow, _write_tensorflow),
    "tensorflow config": of_functions(
        "tensorflow",
        functions_run_eagerly=("config.functions_run_eagerly", "config.run_functions_eagerly"),
        jit="config.optimizer.set_jit",
        tensor_float_32=(
            "config.experimental.tensor_float_32_execution_enabled",
            "config.experimental.enable_tensor_float_32_execution",
        ),
    ),
    "tensorflow threads": of_functions(
        "tensorflow",
        Reach.RESTART,
        intra_op="config.threading.set_intra_op_parallelism_threads",
        inter_op="config.threading.set_inter_op_parallelism_threads",
    ),
    "keras": of_functions(
        "keras",
        floatx=("backend.floatx", "backend.set_floatx"),
        epsilon=("backend.epsilon", "backend.set_epsilon"),
        image_data_format=("backend.image_data_format", "backend.set_image_data_format"),
    ),
    "keras state": Library(
        "keras",
        lambda _: {key: keras_state().get(key) for key in _KERAS_STATE},
        _write_keras_state,
        is_per_thread=True,
    ),
    "keras custom object": Library(
        "keras", _read_custom_objects, _write_custom_object, is_needed_to_load=True
    ),
}

#: Functions whose effect cannot be read back, so that all we can do is to name it.
UNREADABLE: dict[tuple[str, tuple[str, ...]], str] = {
    ("polars", ("set_random_seed",)): "seeded, now unseeded: Polars cannot tell its random state",
    ("torch", ("set_flush_denormal",)): "set, now off: PyTorch cannot tell whether it is on",
}
