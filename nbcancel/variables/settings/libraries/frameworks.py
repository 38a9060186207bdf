"""The settings of PyTorch, JAX, TensorFlow and Keras.

Some have no public getter, or one that starts the runtime or fixes a default. The private names
that stand in for those are all here; a setting whose name is missing is left out.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

from nbcancel.variables.modules import paths
from nbcancel.variables.modules.origins import was_written_by_user
from nbcancel.variables.modules.paths import ABSENT

from .library import Library, Reach, of_functions

# Which devices a worker uses is up to the device that it serves.
_JAX_PLACEMENT = re.compile(r"platform|visible_devices|default_device|backend")
_KERAS_STATE = ("dtype_policy", "interactive_logging", "safe_mode_saving", "object_name_uids")
_CUDNN = ("enabled", "benchmark", "deterministic")


def _read_torch(torch: Any) -> dict[str, Any]:
    found = {f"cudnn.{name}": getattr(torch.backends.cudnn, name) for name in _CUDNN}
    found["deterministic_algorithms"] = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    if (options := paths.get(torch, ("_tensor_str", "PRINT_OPTS"))) is not ABSENT:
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
    return {"default": None if device is ABSENT else str(device)}


@functools.cache
def _is_about_placement(option: str) -> bool:
    return bool(_JAX_PLACEMENT.search(option))


def _of_jax(placement: bool, reach: Reach) -> Library:
    def read(jax: Any) -> dict[str, Any]:
        return {k: v for k, v in jax.config.values.items() if _is_about_placement(k) == placement}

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
    owner = (
        tf.compat.v1
        if key == "eager_execution"
        else sys.modules["tensorflow.python.framework.config"]
    )
    getattr(owner, f"{'enable' if on else 'disable'}_{key}")()


def keras_state() -> dict[str, Any]:
    """What Keras keeps for this thread."""
    module = sys.modules.get("keras.src.backend.common.global_state")
    tracker = getattr(module, "GLOBAL_STATE_TRACKER", None)
    return {} if tracker is None else vars(tracker)


def _write_keras_state(keras: Any, key: str, value: Any) -> None:
    keras_state()[key] = None if value is ABSENT else value


def _read_custom_objects(keras: Any) -> dict[str, Any]:
    registered = keras.utils.get_custom_objects()
    return {name: value for name, value in registered.items() if was_written_by_user(value)}


def _write_custom_object(keras: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        keras.utils.get_custom_objects().pop(name, None)
    else:
        package, _, name_in_it = name.rpartition(">")
        keras.utils.get_custom_objects()[name] = value
        if package:
            keras.utils.register_keras_serializable(package, name_in_it)(value)


LIBRARIES = {
    "torch": of_functions("torch", default_dtype=("get_default_dtype", "set_default_dtype")),
    "torch matmul": of_functions(
        "torch", precision=("get_float32_matmul_precision", "set_float32_matmul_precision")
    ),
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
        "torch", Reach.RESTART, is_per_thread=True, count=("get_num_threads", "set_num_threads")
    ),
    "jax": _of_jax(False, Reach.FAR),
    "jax placement": _of_jax(True, Reach.RESTART),
    "tensorflow": Library("tensorflow", _read_tensorflow, _write_tensorflow),
    "tensorflow config": of_functions(
        "tensorflow",
        functions_run_eagerly=("config.functions_run_eagerly", "config.run_functions_eagerly"),
        jit=("config.optimizer.get_jit", "config.optimizer.set_jit"),
        tensor_float_32=(
            "config.experimental.tensor_float_32_execution_enabled",
            "config.experimental.enable_tensor_float_32_execution",
        ),
    ),
    "tensorflow threads": of_functions(
        "tensorflow",
        Reach.RESTART,
        **{  # type: ignore[arg-type]
            kind: (
                f"config.threading.get_{kind}_parallelism_threads",
                f"config.threading.set_{kind}_parallelism_threads",
            )
            for kind in ("intra_op", "inter_op")
        },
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
