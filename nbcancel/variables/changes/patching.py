"""Changes an object in place, as its twin was changed.

A patch is ``(function, target, payload)``. The function returns a payload that undoes it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

from nbcancel._util import suppress_and_log
from nbcancel.variables.objects import attributes_of, is_pure_python, set_attributes, set_state
from nbcancel.variables.pickling import time_limits
from nbcancel.variables.pickling.reducers import classes, functions, tensors
from nbcancel.variables.pickling.reducers.sides import Receiver

Patch = tuple[Callable[[Any, Any], Any], Any, Any]

#: Subclasses first.
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)


def apply(patch: Patch, receiver: Receiver) -> None:
    """Apply the patch, and note with the receiver how ``roll_back`` can undo it."""
    function, target, payload = patch
    if function in (restore_state, rebuild):
        receiver.undo.append(functools.partial(_set_all, target, attributes_of(target)))
    if (undoing := function(target, payload)) is not None:
        receiver.undo.append(functools.partial(function, target, undoing))


def roll_back(receiver: Receiver) -> None:
    while receiver.undo:
        with suppress_and_log():
            receiver.undo.pop()()


def _set_all(target: Any, attributes: dict[str, Any]) -> None:
    set_attributes(target, (attributes, list(attributes_of(target).keys() - attributes.keys())))


def _container_type(target: Any) -> Any:
    return next(base for base in CONTAINERS if isinstance(target, base))


def contents_of(target: Any) -> Any:
    base = _container_type(target)
    if issubclass(base, dict):
        return list(base.items(target))
    return bytes(target) if base is bytearray else list(base.__iter__(target))


def set_contents(target: Any, contents: Any) -> Any:
    base, old = _container_type(target), contents_of(target)
    if base in (list, bytearray):
        base.__setitem__(target, slice(None), contents)
        return old
    base.clear(target)
    if base is collections.OrderedDict:
        for key, value in contents:
            base.__setitem__(target, key, value)
    else:
        (base.extend if base is collections.deque else base.update)(target, contents)
    return old


def set_items(target: Any, items: Any) -> Any:
    """Patch an ``array.array``."""
    old = target[:]
    target[:] = items
    return old


def set_elements(array: Any, elements: Any) -> Any:
    """Patch an array of objects."""
    old = array.copy()
    array[...] = elements
    return old


def set_layout(array: Any, layout: tuple[Any, Any, bool]) -> Any:
    old = (array.shape, array.dtype, array.flags.writeable)
    shape, dtype, writeable = layout
    if array.dtype != dtype:
        array.dtype = dtype
    if array.shape != shape:
        array.shape = shape
    if array.flags.writeable != writeable:
        array.flags.writeable = writeable
    return old


def set_tensor(tensor: Any, state: tuple[Any, bool, Any]) -> Any:
    data, requires_grad, extras = state
    old = (None if data is None else tensor.data, tensor.requires_grad, tensors.extras(tensor))
    if data is not None:
        tensor.data = data
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
    tensors.set_extras(tensor, extras)
    return old


def function_parts(function: Any) -> dict[str, Any]:
    return {name: getattr(function, name) for name in (*functions.SLOTS, "__code__")}


def set_function(function: Any, parts: dict[str, Any]) -> Any:
    old = function_parts(function)
    for name, value in parts.items():
        setattr(function, name, value)
    return old


def set_cell(cell: Any, contents: list[Any]) -> Any:
    old = functions.cell_contents(cell)
    functions.fill_cell(cell, contents)
    return old


def set_class(cls: type, change: tuple[dict[str, Any], list[str]]) -> Any:
    values, deleted = change
    old = classes.attributes_of(cls)
    kept = {name: value for name, value in old.items() if name not in deleted}
    classes.set_attributes(cls, kept | values)
    return old, [name for name in values if name not in old]


def restore_state(target: Any, change: tuple[Any, Any, list[str], list[str]]) -> Any:
    """Patch through ``__setstate__``. Attributes that the step left alone keep their values."""
    state, setter, deleted, untouched = change
    old = attributes_of(target)
    undoing: Any = None
    if not is_pure_python(type(target)):
        with suppress_and_log():
            undoing = (target.__reduce_ex__(5)[2], setter, [], [])
    set_attributes(target, ({}, deleted))
    set_state(target, state, setter, time_limits.call)
    set_attributes(target, ({name: old[name] for name in untouched if name in old}, []))
    return undoing


def rebuild(target: Any, reduced: tuple[Any, ...]) -> None:
    """Build a copy, and take over its attributes."""
    build, arguments, state, _, _, setter = reduced
    fresh = time_limits.call(build, *arguments)
    if state is not None:
        set_state(fresh, state, setter, time_limits.call)
    if fresh is not target:
        _set_all(target, attributes_of(fresh))
        if hasattr(type(fresh), "__del__"):  # it must not close what it has handed over
            _set_all(fresh, {})
