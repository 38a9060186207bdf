"""The parts of each kind of object that can change, and the patch that repeats a change."""

from __future__ import annotations

import array
import datetime
import decimal
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xxhash

from nbcancel.adapters import runtimes

from . import classes, functions, patches, stopping, tensors
from .handles import Unusable
from .packing import Packer
from .patches import Patch
from .reducers import own_reducer_for
from .residents import ATOMS

if TYPE_CHECKING:
    from .changes import Baseline

_CONSTANT = (
    *(types.ModuleType, types.CodeType, types.BuiltinFunctionType, range, Unusable),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal),
)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def same_objects(old: Collection[Any], new: Collection[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


@dataclass(frozen=True)
class Aspect:
    """One part of an object that can change."""

    #: What to remember: objects to compare by identity, and data to compare by value.
    look: Callable[[Baseline, Any], tuple[list[Any], Any]]
    #: Given what was remembered. None if it cannot be done in place.
    patch: Callable[[Baseline, Any, list[Any], Any], Patch | None]


#: A twin, one aspect of it, and what was remembered of that.
Look = tuple[Any, Aspect, list[Any], Any]


def items_of(container: Any) -> list[Any]:
    return _flat(container) if type(container) is dict else list(container)


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def unflat(flat: list[Any]) -> dict[Any, Any]:
    half = len(flat) // 2
    return dict(zip(flat[:half], flat[half:], strict=True))


def _difference(baseline: Baseline, old: list[Any], new: dict[str, Any]) -> Any:
    before = unflat(old)
    values = {
        name: value
        for name, value in new.items()
        if name not in before or before[name] is not value or id(value) in baseline.replaced
    }
    return values, [name for name in before if name not in new]


def _look_at_contents(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    cls = type(value)
    if isinstance(value, bytearray):
        return [], xxhash.xxh3_128_digest(value)
    contents = patches.contents_of(value)
    return [part for pair in contents for part in pair] if issubclass(cls, dict) else contents, None


def _patch_attributes(baseline: Baseline, value: Any, old: list[Any], cls: Any) -> Patch:
    values, deleted = _difference(baseline, old, patches.attributes_of(value))
    if type(value) is not cls:
        values["__class__"] = type(value)
    return patches.set_attributes, value, (values, deleted)


def _look_at_array(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    start = value.__array_interface__["data"][0]
    return [], (start, value.nbytes, value.shape, value.strides, value.dtype, value.flags.writeable)


def _patch_array(baseline: Baseline, value: Any, _: list[Any], old: Any) -> Patch | None:
    now = _look_at_array(baseline, value)[1]
    if now[:2] != old[:2] or not (value.flags.c_contiguous or now[2:4] == old[2:4]):
        return None
    return patches.set_layout, value, (value.shape, value.dtype, value.flags.writeable)


def _look_at_elements(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    plain = value.view(sys.modules["numpy"].ndarray)
    if value.dtype == object:
        return plain.ravel().tolist(), None
    return [], baseline.signer.digest(plain.tolist())


def _look_at_tensor(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    grad, attributes, hooks = tensors.extras(value)
    return [grad, *_flat(attributes), *hooks], (tensors.layout(value), value.requires_grad)


def _patch_tensor(baseline: Baseline, value: Any, _: list[Any], old: Any) -> Patch:
    data = None if tensors.layout(value) == old[0] else value.detach()
    return patches.set_tensor, value, (data, value.requires_grad, tensors.extras(value))


def _look_through_pickle(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    head, state, met = baseline.signer.sign(value)
    return [baseline.by_id[twin] for twin in met], (head, state)


def _patch_through_pickle(baseline: Baseline, value: Any, _: list[Any], old: Any) -> Patch | None:
    cls, signer = type(value), baseline.signer
    if runtimes.runtime_held_by(value) or hasattr(cls, "__array_finalize__"):
        return None  # an array's `__setstate__` frees the memory under its views
    head = signer.sign(value)[0]
    if not head:
        return None
    reduced = _, arguments, state, items, pairs, setter = stopping.call(signer.reduce, value)
    signer.spans.clear()
    is_pure = not any(map(classes.is_native, cls.__mro__[:-1]))
    is_built_alike = head == old[0] and not any(id(part) in baseline.replaced for part in arguments)
    if is_built_alike and state is not None and (is_pure or setter or hasattr(cls, "__setstate__")):
        before, now = baseline.attributes[id(value)], patches.attributes_of(value)
        untouched = [
            name
            for name, part in now.items()
            if before.get(name, now) is part
            and (type(part) in ATOMS or id(part) in baseline.by_id)
            and id(part) not in baseline.replaced
        ]
        deleted = [name for name in before if name not in now]
        return patches.restate, value, (state, setter, deleted, untouched)
    return (patches.transplant, value, reduced) if is_pure and not (items or pairs) else None


CONTENTS = Aspect(
    _look_at_contents,
    lambda _, value, *old: (patches.set_contents, value, patches.contents_of(value)),
)
ATTRIBUTES = Aspect(
    lambda _, value: (_flat(patches.attributes_of(value)), type(value)), _patch_attributes
)
TUPLE = Aspect(lambda _, value: (value, None), lambda *_: None)
_ARRAY = Aspect(_look_at_array, _patch_array)
_ELEMENTS = Aspect(
    _look_at_elements, lambda _, value, *old: (patches.set_elements, value, value.copy())
)
_ITEMS = Aspect(
    lambda _, value: ([], xxhash.xxh3_128_digest(value)),
    lambda _, value, *old: (patches.set_items, value, value[:]),
)
TENSOR = Aspect(_look_at_tensor, _patch_tensor)
_FUNCTION = Aspect(
    lambda _, value: (list(patches.function_parts(value).values()), None),
    lambda _, value, *old: (patches.set_function, value, patches.function_parts(value)),
)
_CELL = Aspect(
    lambda _, value: (functions.cell_contents(value), None),
    lambda _, value, *old: (patches.set_cell, value, functions.cell_contents(value)),
)
CLASS = Aspect(
    lambda _, value: (_flat(classes.attributes_of(value)), None),
    lambda baseline, value, old, _: (
        patches.set_class,
        value,
        _difference(baseline, old, classes.attributes_of(value)),
    ),
)
PICKLED = Aspect(_look_through_pickle, _patch_through_pickle)


@functools.lru_cache(maxsize=2048)
def _aspects_of_type(cls: Any) -> tuple[Aspect, ...]:
    numpy = sys.modules.get("numpy")
    if cls in ATOMS or issubclass(cls, _CONSTANT):
        return ()
    if numpy and issubclass(cls, numpy.dtype | numpy.generic) and cls is not numpy.void:
        return ()
    own = (ATTRIBUTES,) if cls.__dictoffset__ or hasattr(cls, "__slots__") else ()
    if issubclass(cls, patches.CONTAINERS):
        return (CONTENTS, *own)
    if issubclass(cls, tuple | frozenset):
        return (TUPLE, *own)
    if cls is array.array:
        return (_ITEMS,)
    if cls is types.CellType:
        return (_CELL,)
    is_ordinary = (
        all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLING)
        and not any(map(classes.is_native, cls.__mro__[:-1]))
        and cls not in Packer.dispatch_table
        and own_reducer_for(cls) is None
    )
    is_member = isinstance(cls, enum.EnumType)
    return (ATTRIBUTES,) if is_ordinary or is_member or cls is types.SimpleNamespace else (PICKLED,)


def aspects_of(value: Any) -> tuple[Aspect, ...]:
    cls = type(value)
    aspects = _aspects_of_type(cls)  # type: ignore[arg-type]
    if not aspects or aspects[0] is not PICKLED:
        return aspects
    if issubclass(cls, type):
        return (CLASS,) if classes.goes_by_value(value) else ()
    if cls is types.FunctionType:
        return () if functions.is_importable(value) else (_FUNCTION, ATTRIBUTES)
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.ndarray):
        from .arrays import is_plain

        if is_plain(value):
            found = (_ARRAY, _ELEMENTS) if value.dtype.hasobject else (_ARRAY,)
            return found if cls in (numpy.ndarray, numpy.memmap) else (*found, ATTRIBUTES)
    return (TENSOR,) if tensors.is_plain(value) else aspects
