"""Finds which twins have changed since a baseline, and the patches that repeat those changes."""

from __future__ import annotations

import array
import collections
import datetime
import decimal
import enum
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from nbcancel.adapters import runtimes
from nbcancel.variables.objects import ATOMS, attributes_of, is_pure_python, set_attributes
from nbcancel.variables.pickling import time_limits
from nbcancel.variables.pickling.digests import ShallowDigester
from nbcancel.variables.pickling.packing import Packer
from nbcancel.variables.pickling.placeholders import Placeholder
from nbcancel.variables.pickling.reducers import by_type, classes, functions, tensors
from nbcancel.variables.pickling.regions import Region, RegionIndex, differing_runs

from . import patching
from .patching import Patch

_CONSTANT = (
    *(types.ModuleType, types.CodeType, types.BuiltinFunctionType, range, Placeholder),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal),
)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_PLAIN = frozenset({list, dict, set, tuple})


def _same_objects(old: Collection[Any], new: Collection[Any]) -> bool:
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
    if isinstance(value, bytearray):
        return [], xxhash.xxh3_128_digest(value)
    contents = patching.contents_of(value)
    if issubclass(type(value), dict):
        contents = [part for pair in contents for part in pair]
    return contents, None


def _patch_attributes(baseline: Baseline, value: Any, old: list[Any], cls: Any) -> Patch:
    values, deleted = _difference(baseline, old, attributes_of(value))
    if type(value) is not cls:
        values["__class__"] = type(value)
    return set_attributes, value, (values, deleted)


def _look_at_array(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    start = value.__array_interface__["data"][0]
    return [], (start, value.nbytes, value.shape, value.strides, value.dtype, value.flags.writeable)


def _patch_array(baseline: Baseline, value: Any, _: list[Any], old: Any) -> Patch | None:
    now = _look_at_array(baseline, value)[1]
    if now[:2] != old[:2] or not (value.flags.c_contiguous or now[2:4] == old[2:4]):
        return None
    return patching.set_layout, value, (value.shape, value.dtype, value.flags.writeable)


def _look_at_elements(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    plain = value.view(sys.modules["numpy"].ndarray)
    if value.dtype == object:
        return plain.ravel().tolist(), None
    return [], baseline.digester.digest(plain.tolist())


def _look_at_tensor(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    grad, attributes, hooks = tensors.extras(value)
    return [grad, *_flat(attributes), *hooks], (tensors.layout(value), value.requires_grad)


def _patch_tensor(baseline: Baseline, value: Any, _: list[Any], old: Any) -> Patch:
    data = None if tensors.layout(value) == old[0] else value.detach()
    return patching.set_tensor, value, (data, value.requires_grad, tensors.extras(value))


def _look_through_pickle(baseline: Baseline, value: Any) -> tuple[list[Any], Any]:
    head, state, met = baseline.digester.digest_parts(value)
    return [baseline.by_id[twin] for twin in met], (head, state)


def _patch_through_pickle(baseline: Baseline, value: Any, _: list[Any], old: Any) -> Patch | None:
    cls, digester = type(value), baseline.digester
    if runtimes.runtime_held_by(value) or hasattr(cls, "__array_finalize__"):
        return None  # an array's `__setstate__` frees the memory under its views
    head = digester.digest_parts(value)[0]
    if not head:
        return None
    reduced = _, arguments, state, items, pairs, setter = time_limits.call(digester.reduce, value)
    digester.spans.clear()
    is_pure = is_pure_python(cls)
    is_built_alike = head == old[0] and not any(id(part) in baseline.replaced for part in arguments)
    if is_built_alike and state is not None and (is_pure or setter or hasattr(cls, "__setstate__")):
        before, now = baseline.attributes[id(value)], attributes_of(value)
        untouched = [
            name
            for name, part in now.items()
            if before.get(name, now) is part
            and (type(part) in ATOMS or id(part) in baseline.by_id)
            and id(part) not in baseline.replaced
        ]
        deleted = [name for name in before if name not in now]
        return patching.restore_state, value, (state, setter, deleted, untouched)
    return (patching.rebuild, value, reduced) if is_pure and not (items or pairs) else None


def _whole(setter: Any, getter: Callable[[Any], Any]) -> Callable[..., Patch]:
    """For an aspect whose patch holds all of it, not a difference."""
    return lambda _, value, *old: (setter, value, getter(value))


def _patch_class(baseline: Baseline, cls: Any, old: list[Any], _: Any) -> Patch:
    return patching.set_class, cls, _difference(baseline, old, classes.attributes_of(cls))


CONTENTS = Aspect(_look_at_contents, _whole(patching.set_contents, patching.contents_of))
ATTRIBUTES = Aspect(lambda _, value: (_flat(attributes_of(value)), type(value)), _patch_attributes)
TUPLE = Aspect(lambda _, value: (value, None), lambda *_: None)
_ARRAY = Aspect(_look_at_array, _patch_array)
_ELEMENTS = Aspect(_look_at_elements, _whole(patching.set_elements, lambda value: value.copy()))
_ITEMS = Aspect(
    lambda _, value: ([], xxhash.xxh3_128_digest(value)),
    _whole(patching.set_items, lambda value: value[:]),
)
TENSOR = Aspect(_look_at_tensor, _patch_tensor)
_FUNCTION = Aspect(
    lambda _, value: (list(patching.function_parts(value).values()), None),
    _whole(patching.set_function, patching.function_parts),
)
_CELL = Aspect(
    lambda _, value: (functions.cell_contents(value), None),
    _whole(patching.set_cell, functions.cell_contents),
)
CLASS = Aspect(lambda _, value: (_flat(classes.attributes_of(value)), None), _patch_class)
PICKLED = Aspect(_look_through_pickle, _patch_through_pickle)


@functools.lru_cache(maxsize=2048)
def _aspects_of_type(cls: Any) -> tuple[Aspect, ...]:
    numpy = sys.modules.get("numpy")
    if cls in ATOMS or issubclass(cls, _CONSTANT):
        return ()
    if numpy and issubclass(cls, numpy.dtype | numpy.generic) and cls is not numpy.void:
        return ()
    own = (ATTRIBUTES,) if cls.__dictoffset__ or hasattr(cls, "__slots__") else ()
    if issubclass(cls, patching.CONTAINERS):
        return (CONTENTS, *own)
    if issubclass(cls, tuple | frozenset):
        return (TUPLE, *own)
    if cls is array.array:
        return (_ITEMS,)
    if cls is types.CellType:
        return (_CELL,)
    is_ordinary = (
        all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLING)
        and is_pure_python(cls)
        and cls not in Packer.dispatch_table
        and by_type.own_reducer_for(cls) is None
    )
    is_member = isinstance(cls, enum.EnumType)
    return (ATTRIBUTES,) if is_ordinary or is_member or cls is types.SimpleNamespace else (PICKLED,)


def _aspects_of(value: Any) -> tuple[Aspect, ...]:
    cls = type(value)
    aspects = _aspects_of_type(cls)  # type: ignore[arg-type]
    if not aspects or aspects[0] is not PICKLED:
        return aspects
    if issubclass(cls, type):
        return (CLASS,) if classes.goes_by_value(value) else ()
    if cls is types.FunctionType:
        return () if functions.is_importable(value) else (_FUNCTION, ATTRIBUTES)
    if (numpy := sys.modules.get("numpy")) and issubclass(cls, numpy.ndarray):
        from nbcancel.variables.pickling.reducers.arrays import is_plain  # imports NumPy

        if is_plain(value):
            found = (_ARRAY, _ELEMENTS) if value.dtype.hasobject else (_ARRAY,)
            return found if cls in (numpy.ndarray, numpy.memmap) else (*found, ATTRIBUTES)
    return (TENSOR,) if tensors.is_plain(value) else aspects


def _of_types(objects: list[Any], types: Collection[type]) -> list[Any]:
    return list(itertools.compress(objects, map(types.__contains__, map(type, objects))))


class _Containers:
    """Watches plain containers all at once, as there can be millions."""

    def __init__(self, containers: list[Any]) -> None:
        self.containers = containers
        self._mutable = _of_types(containers, _PLAIN - {tuple})
        self._dicts = _of_types(containers, {dict})
        self._then = self._look()

    def _look(self) -> list[tuple[list[int], list[Any]]]:
        """Lengths and items: of the containers, and then of the dicts' values."""
        chain = itertools.chain.from_iterable
        return [
            (list(map(len, self._mutable)), list(chain(self._mutable))),
            (list(map(len, self._dicts)), list(chain(map(dict.values, self._dicts)))),
        ]

    def changed(self) -> list[Look]:
        now, then = self._look(), self._then
        if all(a[0] == b[0] and _same_objects(a[1], b[1]) for a, b in zip(now, then, strict=True)):
            return []
        held = zip(self._mutable, self._each(then), self._each(now), strict=True)
        return [(it, CONTENTS, old, None) for it, old, new in held if not _same_objects(old, new)]

    def looks(self) -> Iterator[Look]:
        for container, old in zip(self._mutable, self._each(self._then), strict=True):
            yield container, CONTENTS, old, None
        yield from ((each, TUPLE, [*each], None) for each in self.containers if type(each) is tuple)

    def _each(self, look: list[tuple[list[int], list[Any]]]) -> Iterator[list[Any]]:
        """What each container held, as ``CONTENTS`` would have it."""
        (lengths, items), values = look[0], iter(look[1][1])
        ends = itertools.accumulate(lengths)
        for container, end, length in zip(self._mutable, ends, lengths, strict=True):
            held = items[end - length : end]
            if type(container) is dict:
                held = [part for key in held for part in (key, next(values))]
            yield held


def is_watched(value: Any) -> bool:
    return bool(_aspects_of(value)) and not runtimes.runtime_held_by(value)


class Baseline:
    """The twins and their memory as they are now, to compare with later."""

    def __init__(
        self,
        namespace: dict[str, Any],
        twins: Iterable[Any],
        regions: list[Region],
        opaque: Collection[int] = (),
        *,
        hashes: bool = True,
    ) -> None:
        """Twins whose ids are ``opaque`` are not watched, nor is memory without ``hashes``."""
        self.by_id = {id(twin): twin for twin in twins}
        self.regions = regions
        self.digester = ShallowDigester(namespace, RegionIndex(regions), self.by_id)
        #: The ids of the twins that cannot be patched. ``patches_for`` fills it.
        self.replaced: set[int] = set()
        self.attributes: dict[int, dict[str, Any]] = {}
        self._looks: list[Look] = []
        watched = [twin for key, twin in self.by_id.items() if key not in opaque]
        self._batches = [_Containers([twin for twin in watched if type(twin) in _PLAIN])]
        for twin in [twin for twin in watched if type(twin) not in _PLAIN]:
            key = id(twin)
            for aspect in _aspects_of(twin):
                if aspect is PICKLED:  # first, as it may give the object a `__dict__` to pickle
                    self.attributes[key] = attributes_of(twin)
                self._looks.append((twin, aspect, *aspect.look(self, twin)))
        for region in regions if hashes else ():
            if region.shared and region.writable and region.digests is None:
                region.digests = region.hash_chunks()

    def watch_plain(self, objects: list[Any]) -> None:
        """Also watch the containers among these. Add them to ``by_id`` before making patches."""
        self._batches.append(_Containers(_of_types(objects, _PLAIN)))
        for buffer in _of_types(objects, {bytearray}):
            self._looks.append((buffer, CONTENTS, *CONTENTS.look(self, buffer)))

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

    def changed(self) -> list[Look]:
        found = [look for batch in self._batches for look in batch.changed()]
        for look in self._looks:
            twin, aspect, objects, data = look
            if aspect is not TUPLE:
                objects_now, data_now = aspect.look(self, twin)
                if data_now != data or not _same_objects(objects, objects_now):
                    found.append(look)
        return found

    def looks(self) -> Iterator[Look]:
        """All that was remembered."""
        return itertools.chain(*(batch.looks() for batch in self._batches), self._looks)

    def patches_for(self, changed: list[Look], replaced: Iterable[int] = ()) -> list[Patch]:
        """In the order to apply them. The twins with ids in ``replaced`` are not patched."""
        self.replaced = set(replaced)
        users = functools.cache(self._users)
        pending = collections.deque(changed)
        pending.extend(look for key in self.replaced for look in users().get(key, ()))
        made: dict[tuple[int, Aspect], Patch] = {}
        while pending:
            twin, aspect, objects, data = pending.popleft()
            if id(twin) in self.replaced:
                continue
            if (patch := aspect.patch(self, twin, objects, data)) is not None:
                made[id(twin), aspect] = patch
            else:
                self.replaced.add(id(twin))
                pending.extend(users().get(id(twin), ()))
        # A constructor or a `__setstate__` may read its parts, so those are patched first.
        order = list(reversed(made))
        order.sort(key=lambda key: key[1] is PICKLED)
        return [made[key] for key in order if key[0] not in self.replaced]

    def _users(self) -> dict[int, list[Look]]:
        plain: list[Look] = []
        for twin in (twin for batch in self._batches for twin in batch.containers):
            items = _flat(twin) if type(twin) is dict else list(twin)
            plain.append((twin, TUPLE if type(twin) is tuple else CONTENTS, items, None))
        users = collections.defaultdict(list)
        for look in (*plain, *self._looks):
            for key in set(map(id, look[2])):
                if key in self.by_id:
                    users[key].append(look)
        return users
