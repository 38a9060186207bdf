"""Twins that outlast their step, because a resident refers to them.

A resident trainer may hold a model that also travels to the notebook. Sending the model afresh
would leave the trainer with an old copy. So the pair stays linked: the next step that uses the
resident starts by patching the worker's object with what the notebook has done to its own.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from nbcancel.steps import Holder
from nbcancel.variables.changes.baseline import Baseline, is_watched
from nbcancel.variables.changes.patching import Patch
from nbcancel.variables.handles import residents
from nbcancel.variables.handles.handle import Handle, target_of
from nbcancel.variables.modules.main_module import worker_namespace
from nbcancel.variables.pickling.packing import Packer, as_sendable
from nbcancel.variables.pickling.reducers import by_type, tensors
from nbcancel.variables.pickling.regions import Region, RegionIndex, differing_runs

from .payloads import LinkOffer, LinkUpdate

#: In a worker, by token.
_ends: dict[str, tuple[list[Any], list[Region]]] = {}


def offer(
    values: Iterable[Any], twins: dict[int, Any], packed: dict[int, Any], regions: list[Region]
) -> LinkOffer | None:
    """In a worker: link those of the step's twins and packed objects that ``values`` reach."""
    reached = {id(part): part for value in values for part in residents.reachable_from(value)}

    def linked(objects: dict[int, Any]) -> dict[int, Any]:
        return {n: each for n, each in objects.items() if id(each) in reached and is_watched(each)}

    old, new = linked(twins), linked(packed)
    index = RegionIndex(regions)
    found = (index.find(span) for span in spans_of(reached.values())) if regions else ()
    used = sorted({at[0] for at in found if at})
    if not (old or new or used):
        return None
    token = uuid.uuid4().hex
    _ends[token] = ([*old.values(), *new.values()], [regions[number] for number in used])
    return LinkOffer(token, list(old), list(new), used)


def spans_of(values: Iterable[Any]) -> list[Any]:
    """The memory of those that are arrays or tensors."""
    probe = Packer(worker_namespace(), is_outbound=True, keeps_views=True)
    probe.is_for_sending = False
    for value in values:
        is_array = hasattr(type(value), "__array_finalize__") or tensors.is_plain(value)
        if is_array and (reducer := by_type.reducer_for(type(value))):  # type: ignore[arg-type]
            reducer(probe, value)
    return probe.spans


def reopen(update: LinkUpdate) -> tuple[list[Any], list[Region]]:
    """In a worker: the linked objects and regions, with the notebook's bytes written to them."""
    objects, regions = _ends[update.token]
    for index, offset, data in update.memory:
        if not regions[index].has_moved():
            regions[index].write(offset, data)
    for region in regions:
        region.digests = None
    return [objects[position] for position in update.positions], regions


def _drop(token: str) -> None:
    _ends.pop(token, None)


class Link:
    """The notebook's end of a link. It lives as long as one of its handles does."""

    def __init__(
        self,
        token: str,
        holder: Holder,
        namespace: dict[str, Any],
        objects: dict[int, Any],
        regions: list[Region],
        handles: Sequence[Handle],
    ) -> None:
        """``objects`` are by their position at the worker's end."""
        self.token = token
        self.handles = weakref.WeakSet(handles)
        # They are not packed again, and a resident's own thread may have dropped them by now.
        self.usage = residents.globals_used_by(objects.values(), namespace)
        for handle in handles:
            self.usage.add(target_of(handle).resident.usage)
            target_of(handle).link = self
        for region in regions:
            region.digests = None
        self._objects = objects
        self.regions = regions
        self._baseline = Baseline(namespace, objects.values(), regions)
        self._digests = [region.digests for region in regions]
        weakref.finalize(self, holder.post, _drop, token).atexit = False

    def update(self, *, copy: bool) -> tuple[LinkUpdate, list[Any], list[Patch]]:
        """What the worker lacks, the objects that are still twins, and the patches to send."""
        patches = self._baseline.patches_for(self._baseline.changed())
        replaced = self._baseline.replaced
        kept = {at: value for at, value in self._objects.items() if id(value) not in replaced}
        memory = [
            (index, start, as_sendable(region.view()[start:end], copy=copy))
            for index, (region, old) in enumerate(zip(self.regions, self._digests, strict=True))
            if old is not None and not region.has_moved()
            for start, end in differing_runs(old, region.hash_chunks())
        ]
        positions = {id(value): at for at, value in enumerate(kept.values())}
        targets = [positions[id(patch[1])] for patch in patches]
        keys = [target_of(handle).resident.key for handle in self.handles]
        update = LinkUpdate(self.token, list(kept), targets, memory, keys)
        return update, list(kept.values()), patches
