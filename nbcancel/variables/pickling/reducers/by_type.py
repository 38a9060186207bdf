"""Chooses how each type is pickled, where pickle's and cloudpickle's way will not do."""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import logging
import os
import pickle
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

from nbcancel.cancel import transparent
from nbcancel.variables.modules import finalizers, module_goes_by_value, paths
from nbcancel.variables.objects import update_dict
from nbcancel.variables.settings import randomness
from nbcancel.variables.settings.libraries import logs

from . import classes, dataframes, functions, tensors, verified
from .sides import BasePacker, Reduced

Reducer = Callable[[BasePacker, Any], Any]


@functools.lru_cache(maxsize=2048)
def reducer_for(cls: Any) -> Reducer | None:
    """The type's own reducer, after a note of what else the transfer must know of the value."""
    reducer = own_reducer_for(cls)
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    is_generator, is_finalizable = randomness.is_generator(cls), finalizers.has_users_finalizer(cls)
    if not (is_callable or is_generator or is_finalizable):
        return reducer

    @transparent
    def note_and_reduce(packer: BasePacker, value: Any) -> Any:
        if is_generator:
            packer.generators.append(value)
        if is_finalizable:
            packer.finalizable.append(value)
        if is_callable:  # as every class is, so this covers instances too
            packer.met.add(module if type(module := getattr(value, "__module__", 0)) is str else 0)
            if reducer is None and (original := paths.reference_to_displaced(value)):
                return original.__reduce__()
        return NotImplemented if reducer is None else reducer(packer, value)

    return note_and_reduce


@functools.lru_cache(maxsize=2048)
def own_reducer_for(cls: Any) -> Reducer | None:
    if (reducer := _BY_TYPE.get(cls)) is not None:
        return reducer
    for base, reducer in _BY_BASE:
        if issubclass(cls, base):
            return reducer
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.ndarray):
        from .arrays import reduce_array  # late, as it imports NumPy

        return reduce_array
    if cls.__module__ == "__main__" and isinstance(cls.__reduce__, types.FunctionType):
        return _notebook_instance
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if "pandas" in packages:
        return dataframes.reducer_for(cls)
    if "torch" in packages:
        if issubclass(cls, sys.modules["torch"].Tensor):
            return tensors.reduce_tensor
        if issubclass(cls, sys.modules["torch"].optim.Optimizer):
            return tensors.reduce_optimizer
    if "keras" in packages and hasattr(cls, "variables") and hasattr(cls, "get_config"):
        return verified.reduce_keras
    if verified.is_array(cls):
        return verified.reduce_array
    return None


def _module(packer: BasePacker, module: types.ModuleType) -> Any:
    if vars(module) is packer.namespace:
        return __import__, ("__main__",)
    packer.modules.append(module)
    packer.met.add(name := module.__name__)
    if sys.modules.get(name, module) is not module:
        name = next((key for key, value in sys.modules.items() if value is module), name)
    if name in sys.modules and not module_goes_by_value(module):
        return _import, (name,)
    return packer.dispatch_table[types.ModuleType](module)


def _import(name: str) -> types.ModuleType:
    if name not in sys.modules:
        __import__(name.partition(".")[0])  # which may be what makes the rest exist
        __import__(name)
    return sys.modules[name]


def _file(packer: BasePacker, file: Any) -> Reduced:
    """cloudpickle would turn an open file into a copy of its text."""
    for name in ("stdin", "stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    if not file.closed:
        raise pickle.PicklingError(f"an open file cannot be copied ({getattr(file, 'name', file)})")
    # What `with open(...) as file` leaves behind.
    is_text = isinstance(file, io.TextIOBase)
    return _closed_file, (getattr(file, "name", None), getattr(file, "mode", "r"), is_text)


def _closed_file(name: Any, mode: str, is_text: bool) -> Any:
    raw: Any = io.FileIO(os.devnull, "r" if "r" in mode else "w")
    raw.name = name
    file: Any = io.BufferedReader(raw) if "r" in mode else io.BufferedWriter(raw)
    if is_text:
        file = io.TextIOWrapper(file, "utf-8")
        file.mode = mode
    file.close()
    return file


def _stream(packer: BasePacker, stream: Any) -> Any:
    is_standard = stream is sys.stdout or stream is sys.stderr
    return _file(packer, stream) if is_standard else NotImplemented


def _exception(packer: BasePacker, error: BaseException) -> Any:
    """Pickle calls the class with ``args``, which is wrong for most that define ``__init__``."""
    cls: Any = type(error)
    native = builtin_base(cls)
    if cls is native or cls.__reduce__ is not native.__reduce__:
        return NotImplemented
    arguments = error.__reduce__()[1]
    return rebuild_exception, (cls, arguments), dict(vars(error)), None, None, update_dict


def builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def rebuild_exception(cls: Any, arguments: tuple[Any, ...]) -> BaseException:
    native = builtin_base(cls)
    try:
        error = native.__new__(cls, *arguments)
    except TypeError:
        error = cls(*arguments)
    else:
        with contextlib.suppress(TypeError):
            native.__init__(error, *arguments)
    return typing.cast(BaseException, error)


def _cached_function(packer: BasePacker, cached: Any) -> Any:
    if functions.is_importable(cached):
        return NotImplemented
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    arguments = (cached.__wrapped__, cached.cache_parameters())
    return _cache, arguments, attributes, None, None, update_dict


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(packer: BasePacker, cached: Any) -> Reduced:
    return type(cached), (cached.func,), {"attrname": cached.attrname}


def _weak_reference(packer: BasePacker, reference: Any) -> Reduced:
    return _refer_weakly, (reference(),)


def _refer_weakly(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def _weak_mapping(packer: BasePacker, mapping: Any) -> Reduced:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _new_type(packer: BasePacker, new_type: Any) -> Any:
    if functions.is_importable(new_type):
        return NotImplemented
    return typing.NewType, (new_type.__name__, new_type.__supertype__), dict(vars(new_type))


@transparent
def _notebook_instance(packer: BasePacker, value: Any) -> Any:
    """A sentinel reduces to its global name, which the other side does not have yet."""
    if type(value) in packer.dispatch_table:
        return NotImplemented
    reduced = value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return object.__new__, (type(value),), dict(getattr(value, "__dict__", {})) or None
    return reduced


def _type_parameter(packer: BasePacker, parameter: Any) -> Any:
    if parameter.__module__ not in ("__main__", "typing"):
        return NotImplemented
    return _make_type_parameter, (type(parameter), parameter.__name__)


def _make_type_parameter(cls: Any, name: str) -> Any:
    parameter = cls(name)
    parameter.__module__ = "__main__"
    return parameter


def _lock(packer: BasePacker, lock: Any) -> Any:
    if not packer.copies_locks:
        return NotImplemented
    if isinstance(lock, threading.Condition):  # a thread may be waiting on the other side's own
        raise pickle.PicklingError("it is used by threads")
    return _new_lock, (not isinstance(lock, LOCKS[0]),)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _method(packer: BasePacker, method: types.MethodType) -> Reduced:
    return _bind, (method.__func__, method.__self__)


def _bind(function: Any, instance: Any) -> Any:
    return types.MethodType(function, instance)


LOCKS = (type(threading.Lock()), type(threading.RLock()))
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)

_BY_TYPE: dict[Any, Reducer] = {
    **dict.fromkeys((*LOCKS, threading.Condition), _lock),
    types.FunctionType: functions.reduce_function,
    types.CodeType: functions.reduce_code,
    types.CellType: functions.reduce_cell,
    types.MethodType: _method,
    type(functools.cache(len)): _cached_function,
    functools.cached_property: _cached_property,
    typing.NewType: _new_type,
    weakref.ref: _weak_reference,
    **dict.fromkeys((weakref.WeakKeyDictionary, weakref.WeakValueDictionary), _weak_mapping),
    **dict.fromkeys((typing.ParamSpec, typing.TypeVarTuple), _type_parameter),
    **dict.fromkeys(_FILES, _file),
}
_BY_BASE: list[tuple[type, Reducer]] = [
    (type, classes.reduce_class),
    (enum.Enum, classes.reduce_member),
    (types.ModuleType, _module),
    (BaseException, _exception),
    (io.TextIOBase, _stream),
    (logging.Handler, logs.reduce_handler),
]
