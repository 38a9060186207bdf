"""Chooses the reducer for each of a framework's objects."""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbcancel.adapters import gpu_values, runtimes
from nbcancel.cancel import transparent
from nbcancel.variables.objects import attributes_of, is_pure_python, set_attributes
from nbcancel.variables.pickling.packing import HoldsRuntime

from . import gpu_arrays, jax, keras, tensorflow
from .base import FrameworkPacker, Lost, same

# Keras comes first, as its classes also derive from its backend's.
_REDUCERS: dict[str, Callable[[FrameworkPacker, Any], Any]] = {
    "keras": keras.reduce,
    "tensorflow": tensorflow.reduce,
    "jax": jax.reduce,
    "jaxlib": jax.reduce,
    "torch": gpu_arrays.reduce_tensor,
    "cupy": gpu_arrays.reduce_cupy,
}

_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"}
_PICKLING |= {"__getnewargs_ex__"}
_BY_KERAS = "copied by Keras, without what it shared with other variables or has no config for"


class WholePacker(FrameworkPacker):
    """Packs any value, whatever runtime it holds."""

    #: False to leave Keras's objects to Keras, which can save some that hold the unpicklable.
    takes_keras_apart = True

    def dump_data(self, value: Any) -> None:
        """Dump what ``fetch`` gives for it."""
        torch = sys.modules.get("torch")
        has_state = torch and isinstance(value, torch.nn.Module | torch.optim.Optimizer)
        is_keras = "keras" in _packages_of(type(value))  # type: ignore[arg-type]
        self.dump_checked(value.state_dict() if has_state and not is_keras else value)

    @transparent
    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (gpu_arrays.TorchStorage, gpu_arrays.CuPyMemory):
            return value.reduce(self)
        if not (packages := _packages_of(kind)):
            return super().reducer_override(value)
        if why := gpu_values.why_unreadable(value):
            self.differences[f"parts of it were {why}"] = None
            return Lost, (why,)
        runtime = runtimes.runtime_held_by(value)
        for package in packages:
            if package == "keras" and not (self.takes_keras_apart or self.as_host):
                break
            is_on_cpu = package == "torch" and not runtime
            if not is_on_cpu and (reduced := _REDUCERS[package](self, value)) is not NotImplemented:
                self.met.update(() if self.as_host else [package.removesuffix("lib")])
                return reduced
        if runtime and self.as_host:
            if (data := runtimes.to_host(value)) is NotImplemented:
                raise HoldsRuntime(f"it is tied to {runtime.name}")
            return same, (data,)
        is_model = runtime and hasattr(value, "get_weights")  # its pickling reads them by itself
        if is_model and (why := gpu_values.trouble()):
            raise pickle.PicklingError(f"it may be on a GPU, and {why}")
        if is_model:
            self.differences[_BY_KERAS] = None
        self.holds_runtime |= bool(is_model) or gpu_values.is_on_gpu(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and _has_only_attributes(kind):
            # Pickle would call its `__new__` and its `__getattr__`, and many cannot bear that.
            return object.__new__, (kind,), (attributes_of(value), []), None, None, set_attributes
        return reduced


@functools.lru_cache(maxsize=2048)
def _has_only_attributes(kind: type) -> bool:
    own = {name for base in kind.__mro__[:-1] for name in vars(base)}
    return is_pure_python(kind) and kind not in copyreg.dispatch_table and not own & _PICKLING


@functools.lru_cache(maxsize=2048)
def _packages_of(kind: type) -> tuple[str, ...]:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    is_definition = issubclass(kind, type | ModuleType)
    return () if is_definition else tuple(name for name in _REDUCERS if name in packages)
