"""TensorFlow's tensors, variables, tables and functions, and the lists that it tracks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbcancel.variables.objects import update_dict
from nbcancel.variables.pickling.reducers import functions
from nbcancel.variables.pickling.reducers.sides import RECEIVER, Receiver, Reduced

from . import tensorflow_names
from .base import FrameworkPacker, Lost, attributes, no_such_device, same, take_array

# After Keras's objects have been filled and mended, as these look into what they are given.
_TURN = 2
_SEEDED_OPS = "the seeded random ops in its tf.function will start new sequences"


def reduce(packer: FrameworkPacker, value: Any) -> Reduced | Any:
    tf, kind = sys.modules["tensorflow"], type(value)
    if (wrapped := tensorflow_names.tracked_container(value)) is not None:
        if packer.as_host:
            return same, (wrapped,)
        return packer.in_two_steps(value, (kind, ([],)), (_TURN, _wrap, wrapped))
    if isinstance(value, tf.Tensor | tf.Variable):
        return _reduce_tensor(packer, value)
    if packer.as_host:
        return _reduce_to_data(value)
    if isinstance(value, tf.types.experimental.GenericFunction):
        return _reduce_function(packer, value)
    if kind in (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable):
        return _table, (kind, *value.export(), tensorflow_names.default_of_table(value))
    if isinstance(value, tf.distribute.Strategy):
        if value is not tf.distribute.get_strategy() or tf.distribute.has_strategy():
            raise pickle.PicklingError("it is distributed by a strategy")
        return tf.distribute.get_strategy, ()
    if isinstance(value, tf.train.Checkpoint):
        return packer.in_two_steps(value, (_empty_checkpoint, (kind,)), attributes(value))
    if isinstance(value, tf.types.experimental.ConcreteFunction):
        raise pickle.PicklingError("it holds a traced graph, as from a SavedModel: make it again")
    if isinstance(value, tf.data.Dataset | tf.data.Iterator):
        raise pickle.PicklingError("a tf.data pipeline cannot be saved: make it again")
    return NotImplemented


def _empty_checkpoint(kind: type) -> Any:
    sys.modules["tensorflow"].train.Checkpoint()  # which starts a clock that all of them read
    return object.__new__(kind)


def _wrap(wrapper: Any, container: Any) -> None:
    type(wrapper).__init__(wrapper, container)


def _reduce_tensor(packer: FrameworkPacker, value: Any) -> Reduced:
    tf = sys.modules["tensorflow"]
    if not tensorflow_names.has_eager_value(value):
        if packer.is_filling and isinstance(value, tf.Tensor):  # which tracing has left in a layer
            return Lost, ("part of a graph",)
        raise pickle.PicklingError("it is part of a graph, or is distributed")
    if value.dtype in (tf.resource, tf.variant):
        raise pickle.PicklingError("it holds a TensorFlow resource")
    packer.holds_runtime = True
    if value.dtype == tf.string or not value.shape.is_fully_defined():
        data: Reduced = same, (_read(value),)
    else:
        read = functools.partial(_read, value)
        data = take_array, packer.add_array(value, value.dtype.as_numpy_dtype, read)
    if packer.as_host:
        return _as_numpy_gives, data
    arguments = RECEIVER, data, value.device, value.dtype
    if isinstance(value, tf.Tensor):
        return _tensor, arguments
    names = ("trainable", "constraint", "synchronization", "aggregation", "shape")
    options = {name: getattr(value, name) for name in names} | {"name": value.name.split(":")[0]}
    own = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    return _variable, (*arguments, options), own, None, None, update_dict


def _read(value: Any) -> Any:
    """On its own device, as a fork must stay off the GPU. The new handle takes the host copy."""
    tf = sys.modules["tensorflow"]
    with tf.device(value.device):
        return sys.modules["numpy"].asarray(tf.identity(value))


def _as_numpy_gives(take: Any, arguments: Any) -> Any:
    return take(*arguments)[()]


@contextlib.contextmanager
def _on(receiver: Receiver, device: str) -> Iterator[Any]:
    import tensorflow as tf

    spec = tf.DeviceSpec.from_string("CPU:0" if receiver.avoids_gpus else device)
    with tf.init_scope():  # a function that is being traced may be the first to ask
        # TensorFlow would quietly take another one.
        if len(tf.config.list_logical_devices(spec.device_type)) <= (spec.device_index or 0):
            raise no_such_device(f"{spec.device_type}:{spec.device_index}")
        with tf.device(spec.to_string()):
            yield tf


def _tensor(receiver: Receiver, data: Reduced, device: str, dtype: Any) -> Any:
    with _on(receiver, device) as tf:
        return tf.identity(tf.convert_to_tensor(data[0](*data[1]), dtype))


def _variable(receiver: Receiver, data: Reduced, device: str, dtype: Any, options: Any) -> Any:
    with _on(receiver, device) as tf:
        return tf.Variable(data[0](*data[1]), dtype=dtype, **options)


def _table(kind: Any, keys: Any, values: Any, default: Any) -> Any:
    lookup = sys.modules["tensorflow"].lookup
    if kind is lookup.StaticHashTable:
        return kind(lookup.KeyValueTensorInitializer(keys, values), default)
    table = kind(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _reduce_function(packer: FrameworkPacker, function: Any) -> Reduced | str:
    """It is traced again when it is next called."""
    if hasattr(function, "__qualname__") and functions.is_importable(function):
        return str(function.__qualname__)
    python_function, instance, options = tensorflow_names.parts_of_function(function)
    if any(map(_has_seeded_op, tensorflow_names.traced_graphs(function))):
        packer.differences[_SEEDED_OPS] = None
    if instance is not None:
        python_function = types.MethodType(python_function, instance)
    fill = _TURN, tensorflow_names.make_function, (python_function, options)
    return packer.in_two_steps(function, (object.__new__, (type(function),)), fill)


def _has_seeded_op(graph: Any) -> bool:
    """Such an op counts its calls inside the runtime, where nothing can read the count."""
    whole = graph.as_graph_def()
    nodes = itertools.chain(whole.node, *(each.node_def for each in whole.library.function))
    return any(n.attr[key].i for n in nodes for key in ("seed", "seed2") if key in n.attr)


def _reduce_to_data(value: Any) -> Reduced | Any:
    tf = sys.modules["tensorflow"]
    if isinstance(value, tf.RaggedTensor):
        return _rows, (value.values, value.row_splits)
    if isinstance(value, tf.SparseTensor):
        return _dense, (value.indices, value.values, value.dense_shape)
    if isinstance(value, tf.Module):
        return list, (list(value.variables),)
    return NotImplemented


def _rows(values: Any, splits: Any) -> list[Any]:
    items = values if type(values) is list else values.tolist()
    return [items[start:end] for start, end in itertools.pairwise(splits)]


def _dense(indices: Any, values: Any, shape: Any) -> Any:
    dense = sys.modules["numpy"].full(shape, b"" if values.dtype == object else 0, values.dtype)
    dense[tuple(indices.T)] = values
    return dense
