"""TensorFlow and Keras."""

from __future__ import annotations

import enum
import sys
from typing import Any

from .base import Runtime


class TensorFlow(Runtime):
    name = "TensorFlow"
    module = "tensorflow"
    packages = frozenset({"tensorflow"})

    def is_live(self) -> bool:
        eager = sys.modules.get("tensorflow.python.eager.context")
        context = getattr(eager, "context_safe", lambda: None)()
        return bool(getattr(context, "_initialized", False)) or self._has_made_a_session()

    def _has_made_a_session(self) -> bool:
        client = sys.modules.get("tensorflow.python.client.session")
        counter = getattr(client, "_python_session_create_counter", None)
        return counter is not None and counter.get_cell().value() > 0

    def holds(self, value: object) -> bool:
        tf = sys.modules.get("tensorflow")
        if tf is None or isinstance(value, tuple | list | dict | enum.Enum | BaseException):
            return False
        return not isinstance(value, tf.DType | tf.TensorShape | tf.TypeSpec) and not hasattr(
            value, "SerializeToString"
        )

    def to_host(self, value: Any) -> Any:
        tf = sys.modules["tensorflow"]
        if isinstance(value, tf.RaggedTensor):
            return value.to_list()
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(tf.sparse.reorder(value)).numpy()
        if isinstance(value, tf.Tensor | tf.Variable) and hasattr(value, "numpy"):
            return value.numpy()
        if isinstance(value, tf.Module):
            return [variable.numpy() for variable in value.variables]
        return NotImplemented


class Keras(Runtime):
    name = "Keras"
    module = "keras"
    packages = frozenset({"keras", "tf_keras"})

    def holds(self, value: object) -> bool:
        for package in self.packages & sys.modules.keys():
            keras = sys.modules[package]
            stateful = (keras.layers.Layer, keras.optimizers.Optimizer, keras.metrics.Metric)
            if isinstance(value, (*stateful, getattr(keras, "Variable", ()))):
                return True
        return type(value).__name__ == "KerasTensor"

    def to_host(self, value: Any) -> Any:
        if hasattr(value, "get_weights"):
            return value.get_weights()
        if isinstance(history := getattr(value, "history", None), dict):
            return history  # what `fit` returns; it refers to the model
        if self.holds(value) and hasattr(value, "variables"):
            return [variable.numpy() for variable in value.variables]
        if self.holds(value) and hasattr(value, "assign"):
            return value.numpy()
        return NotImplemented

    def state(self, value: Any) -> Any:
        compiled_with = id(getattr(value, "optimizer", None))
        return self.to_host(value), compiled_with, getattr(value, "trainable", None)
