"""Finds which twins have changed since a baseline, and the patches that repeat those changes.

Each twin is watched shallowly: a change to an item is that item's business. A twin that no patch
can bring up to date is *replaced* by a copy, which in turn changes whatever refers to it.
"""

from __future__ import annotations

import array
import collections
import datetime
import decimal
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import xxhash

from ..adapters import runtimes
from . import classes, functions, patches, tensors
from .handles import Unusable
from .memory import Region, RegionIndex, differing_runs
from .packing import Packer
from .patches import Patch
from .reducers import reducer_for
from .residents import ATOMS
from .signatures import ShallowSigner

_CONSTANT = (
    *(types.ModuleType, types.CodeType, types.BuiltinFunctionType, range, Unusable),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal),
)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def _same(old: Collection[Any], new: Collection[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


@dataclass(frozen=True)
class _Aspect:
    """One part of an object that can change."""

    #: What to remember: objects to compare by identity, and data to compare by value.
    look: Callable[[Baseline, Any], tuple[list[Any], Any]]
    #: Given what was remembered. None if it cannot be done in place.
    patch: Callable[[Baseline, Any, list[Any], Any], Patch | None]


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _unflat(flat: list[Any]) -> dict[Any, Any]:
    half = len(flat) // 2
    return dict(zip(flat[:half], flat[half:], strict=True))


def _difference(baseline: Baseline, old: list[Any], new: dict[str, Any]) -> Any:
    before = _unflat(old)
    values = {
        name: value
        for name, value in new.items()
        if name not in before or before[name] is not value or id(value) in baseline.replaced
    }
    return values, [name for name in before if name not in new]


def _look_at_contents(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    cls = type(value)
    if cls is list:
        return value[:], None
    if cls is dict:
        return _flat(value), None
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
    reduced = _, arguments, state, items, pairs, setter = signer.reduce(value)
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


_CONTENTS = _Aspect(
    _look_at_contents,
    lambda _, value, *old: (patches.set_contents, value, patches.contents_of(value)),
)
_ATTRIBUTES = _Aspect(
    lambda _, value: (_flat(patches.attributes_of(value)), type(value)), _patch_attributes
)
_TUPLE = _Aspect(lambda _, value: (value, None), lambda *_: None)
_ARRAY = _Aspect(_look_at_array, _patch_array)
_ELEMENTS = _Aspect(
    _look_at_elements, lambda _, value, *old: (patches.set_elements, value, value.copy())
)
_ITEMS = _Aspect(
    lambda _, value: ([], xxhash.xxh3_128_digest(value)),
    lambda _, value, *old: (patches.set_items, value, value[:]),
)
_TENSOR = _Aspect(_look_at_tensor, _patch_tensor)
_FUNCTION = _Aspect(
    lambda _, value: (list(patches.function_parts(value).values()), None),
    lambda _, value, *old: (patches.set_function, value, patches.function_parts(value)),
)
_CELL = _Aspect(
    lambda _, value: (functions.cell_contents(value), None),
    lambda _, value, *old: (patches.set_cell, value, functions.cell_contents(value)),
)
_CLASS = _Aspect(
    lambda _, value: (_flat(classes.attributes_of(value)), None),
    lambda baseline, value, old, _: (
        patches.set_class,
        value,
        _difference(baseline, old, classes.attributes_of(value)),
    ),
)
_PICKLED = _Aspect(_look_through_pickle, _patch_through_pickle)


@functools.lru_cache(maxsize=2048)
def _aspects_of_type(cls: type) -> tuple[_Aspect, ...]:
    numpy = sys.modules.get("numpy")
    if cls in ATOMS or issubclass(cls, _CONSTANT):
        return ()
    if numpy and issubclass(cls, numpy.dtype | numpy.generic) and cls is not numpy.void:
        return ()
    own = (_ATTRIBUTES,) if cls.__dictoffset__ or getattr(cls, "__slots__", ()) else ()
    if issubclass(cls, patches.CONTAINERS):
        return (_CONTENTS, *own)
    if issubclass(cls, tuple | frozenset):
        return (_TUPLE, *own)
    if cls is array.array:
        return (_ITEMS,)
    if cls is types.CellType:
        return (_CELL,)
    is_ordinary = (
        all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLING)
        and not any(map(classes.is_native, cls.__mro__[:-1]))
        and cls not in Packer.dispatch_table
        and reducer_for(cls) is None
    )
    is_member = isinstance(cls, enum.EnumType)
    return (
        (_ATTRIBUTES,) if is_ordinary or is_member or cls is types.SimpleNamespace else (_PICKLED,)
    )


def _aspects(value: Any) -> tuple[_Aspect, ...]:
    cls = type(value)
    aspects = _aspects_of_type(cls)  # type: ignore[arg-type]
    if not aspects or aspects[0] is not _PICKLED:
        return aspects
    if issubclass(cls, type):
        return (_CLASS,) if classes.goes_by_value(value) else ()
    if cls is types.FunctionType:
        return () if functions.is_importable(value) else (_FUNCTION, _ATTRIBUTES)
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.ndarray):
        from .arrays import is_plain

        if is_plain(value):
            found = (_ARRAY, _ELEMENTS) if value.dtype.hasobject else (_ARRAY,)
            return found if cls in (numpy.ndarray, numpy.memmap) else (*found, _ATTRIBUTES)
    return (_TENSOR,) if tensors.is_plain(value) else aspects


def is_watched(value: Any) -> bool:
    return bool(_aspects(value)) and not runtimes.runtime_held_by(value)


class Baseline:
    def __init__(
        self,
        namespace: dict[str, Any],
        twins: Iterable[Any],
        regions: list[Region],
        opaque: Collection[int] = (),
    ) -> None:
        """Twins whose ids are ``opaque`` are not watched."""
        self.by_id = {id(twin): twin for twin in twins}
        self.regions = regions
        self.signer = ShallowSigner(namespace, RegionIndex(regions), self.by_id)
        #: The ids of the twins that cannot be patched. ``patches_for`` fills it.
        self.replaced: set[int] = set()
        self.attributes: dict[int, dict[str, Any]] = {}
        self._looks: list[tuple[Any, _Aspect, list[Any], Any]] = []
        for key, twin in self.by_id.items():
            for aspect in () if key in opaque else _aspects(twin):
                self._looks.append((twin, aspect, *aspect.look(self, twin)))
                if aspect is _PICKLED:
                    self.attributes[key] = patches.attributes_of(twin)
        for region in regions:
            if region.shared and region.writable and region.digests is None:
                region.digests = region.hash_chunks()

    def changed_memory(self) -> list[tuple[int, int, memoryview]]:
        """Region, offset and bytes. Each change is reported once."""
        found = []
        for index, region in enumerate(self.regions):
            if region.digests is not None and region.writable and not region.has_moved():
                old, region.digests = region.digests, region.hash_chunks()
                if old != region.digests:
                    view = region.view()
                    runs = differing_runs(old, region.digests)
                    found += [(index, start, view[start:end]) for start, end in runs]
        return found

    def changed(self) -> list[int]:
        """Positions for ``patches_for``."""
        found = []
        for position, (twin, aspect, objects, data) in enumerate(self._looks):
            if aspect is not _TUPLE:
                objects_now, data_now = aspect.look(self, twin)
                if data_now != data or not _same(objects, objects_now):
                    found.append(position)
        return found

    def patches_for(self, changed: list[int], replaced: Iterable[int] = ()) -> list[Patch]:
        """In the order to apply them. The twins with ids in ``replaced`` are not patched."""
        self.replaced = set(replaced)
        pending = collections.deque(changed)
        users = self._users() if self.replaced else None
        if users is not None:
            pending.extend(position for key in self.replaced for position in users.get(key, ()))
        made: dict[int, Patch] = {}
        while pending:
            twin, aspect, objects, data = self._looks[position := pending.popleft()]
            if id(twin) in self.replaced:
                continue
            if (patch := aspect.patch(self, twin, objects, data)) is not None:
                made[position] = patch
                continue
            self.replaced.add(id(twin))
            users = self._users() if users is None else users
            pending.extend(users.get(id(twin), ()))
        # A constructor or a `__setstate__` may read its parts, so those are patched first.
        order = sorted(made, key=lambda position: (self._looks[position][1] is _PICKLED, -position))
        return [made[position] for position in order if id(made[position][1]) not in self.replaced]

    def _users(self) -> dict[int, list[int]]:
        users = collections.defaultdict(list)
        for position, (_, _, objects, _) in enumerate(self._looks):
            for key in self.by_id.keys() & map(id, objects):
                users[key].append(position)
        return users
