"""Finds which twins have changed since a baseline, and the patches that repeat those changes.

Each twin is watched shallowly: a change to an item is that item's business. A twin that no patch
can bring up to date is *replaced* by a copy, which in turn changes whatever refers to it.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nbcancel.adapters import runtimes

from . import patches
from .aspects import CONTENTS, PICKLED, TUPLE, Aspect, Look, aspects_of, items_of, same_objects
from .memory import Region, RegionIndex, differing_runs
from .patches import Patch
from .signatures import ShallowSigner

_BULK = frozenset({list, dict, set, tuple})


def _of_types(objects: list[Any], types: Collection[type]) -> list[Any]:
    return list(itertools.compress(objects, map(types.__contains__, map(type, objects))))


class _Bulk:
    """Watches plain containers all at once, as there can be millions."""

    def __init__(self, containers: list[Any]) -> None:
        self.containers = containers
        self._mutable = _of_types(containers, _BULK - {tuple})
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
        if all(a[0] == b[0] and same_objects(a[1], b[1]) for a, b in zip(now, then, strict=True)):
            return []
        return [
            (container, CONTENTS, old, None)
            for container, old, new in zip(
                self._mutable, self._each(then), self._each(now), strict=True
            )
            if not same_objects(old, new)
        ]

    def looks(self) -> Iterator[Look]:
        for container, old in zip(self._mutable, self._each(self._then), strict=True):
            yield container, CONTENTS, old, None
        yield from ((each, TUPLE, [*each], None) for each in self.containers if type(each) is tuple)

    def _each(self, look: list[tuple[list[int], list[Any]]]) -> Iterator[list[Any]]:
        """What each container held, as ``CONTENTS`` would have it."""
        (lengths, items), values = look[0], iter(look[1][1])
        for container, end, length in zip(
            self._mutable, itertools.accumulate(lengths), lengths, strict=True
        ):
            held = items[end - length : end]
            yield (
                [x for key in held for x in (key, next(values))]
                if type(container) is dict
                else held
            )


def is_watched(value: Any) -> bool:
    return bool(aspects_of(value)) and not runtimes.runtime_held_by(value)


class Baseline:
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
        self.signer = ShallowSigner(namespace, RegionIndex(regions), self.by_id)
        #: The ids of the twins that cannot be patched. ``patches_for`` fills it.
        self.replaced: set[int] = set()
        self.attributes: dict[int, dict[str, Any]] = {}
        self._looks: list[Look] = []
        watched = [twin for key, twin in self.by_id.items() if key not in opaque]
        self._bulks = [_Bulk([twin for twin in watched if type(twin) in _BULK])]
        for twin in [twin for twin in watched if type(twin) not in _BULK]:
            key = id(twin)
            for aspect in aspects_of(twin):
                if aspect is PICKLED:  # first, as it may give the object a `__dict__` to pickle
                    self.attributes[key] = patches.attributes_of(twin)
                self._looks.append((twin, aspect, *aspect.look(self, twin)))
        for region in regions if hashes else ():
            if region.shared and region.writable and region.digests is None:
                region.digests = region.hash_chunks()

    def watch_plain(self, objects: list[Any]) -> None:
        """Also watch the containers among these. Add them to ``by_id`` before making patches."""
        self._bulks.append(_Bulk(_of_types(objects, _BULK)))
        self._looks += [
            (a, CONTENTS, *CONTENTS.look(self, a)) for a in _of_types(objects, {bytearray})
        ]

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
        found = [look for bulk in self._bulks for look in bulk.changed()]
        for look in self._looks:
            twin, aspect, objects, data = look
            if aspect is not TUPLE:
                objects_now, data_now = aspect.look(self, twin)
                if data_now != data or not same_objects(objects, objects_now):
                    found.append(look)
        return found

    def looks(self) -> Iterator[Look]:
        """All that was remembered."""
        return itertools.chain(*(bulk.looks() for bulk in self._bulks), self._looks)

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
        plain: list[Look] = [
            (twin, TUPLE if type(twin) is tuple else CONTENTS, items_of(twin), None)
            for bulk in self._bulks
            for twin in bulk.containers
        ]
        users = collections.defaultdict(list)
        for look in (*plain, *self._looks):
            for key in set(map(id, look[2])):
                if key in self.by_id:
                    users[key].append(look)
        return users
