"""Merges a background step's changes with those that the notebook has had since it started.

They *clash* if both are in one slot (see ``merging``), or if one side has replaced a value inside
which the other has changed something. A variable with a clash gets none of the step's changes:
they go to a private copy, which is offered to the user.

What a cancelled or failed step leaves is only partial, so it clashes with nothing and gives way.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from nbcancel.variables.changes import merging
from nbcancel.variables.changes.baseline import PICKLED, TENSOR, Aspect, Baseline, Look
from nbcancel.variables.changes.merging import WHOLE
from nbcancel.variables.changes.patching import Patch
from nbcancel.variables.handles.handle import target_of
from nbcancel.variables.objects import ATOMS
from nbcancel.variables.pickling.digests import digest_of
from nbcancel.variables.pickling.packing import Unpacker
from nbcancel.variables.pickling.reducers.sides import Receiver
from nbcancel.variables.pickling.regions import RegionIndex
from nbcancel.variables.settings.store import Name, Place

from . import links
from .inputs import Inputs
from .payloads import PackedInputs, Reply

#: Those of the background steps that have not ended.
_under_way: weakref.WeakSet[_Edits] = weakref.WeakSet()


class _Edits:
    """What the notebook does to a step's inputs. Twins and regions are known by their ids."""

    def __init__(self, inputs: Inputs) -> None:
        self.slots: dict[int, set[tuple[Aspect, Any]]] = {}
        self.regions: set[int] = set()
        self.rebound: set[Name] = set()
        #: Of the values that were not sent, as the step only binds their names.
        self.changed_unsent: set[Name] = set()
        self._inputs = inputs
        self.start()

    def start(self) -> None:
        """Look away from whatever has happened since ``collect``."""
        inputs, twins = self._inputs, self._inputs.twins.values()
        self.baseline = Baseline(inputs.namespace, twins, inputs.regions, hashes=False)
        self._digests = [region.hash_chunks() if region.shared else [] for region in inputs.regions]
        self._unsent = {name: self._digest(name) for name in inputs.left_behind}
        # A name may be bound in a way that the cell's text does not show.
        self._identities = self._identities_now()

    def collect(self) -> None:
        for look in self.baseline.changed():
            slots = self.slots.setdefault(id(look[0]), set())
            slots.update((look[1], key) for key in merging.changed_here(look))
        for region, digests in zip(self._inputs.regions, self._digests, strict=True):
            if digests and (region.has_moved() or region.hash_chunks() != digests):
                self.regions.add(id(region))
        self.changed_unsent |= {n for n, was in self._unsent.items() if was != self._digest(n)}
        differing = self._identities.items() ^ self._identities_now().items()
        self.rebound |= {name for name, _ in differing}

    def _identities_now(self) -> dict[Name, int]:
        inputs = self._inputs
        places = (name for name in inputs.values if type(name) is Place and not name.library)
        values: dict[Any, Any] = inputs.namespace | {at: inputs.current(at) for at in places}
        return dict(zip(values, map(id, values.values()), strict=True))

    def _digest(self, name: Name) -> bytes | None:
        value = self._inputs.values[name]
        return None if type(value) in ATOMS else digest_of(value, self._inputs.namespace)


class Conflicts:
    """Finds the clashes of one background step, and keeps its changes away from them."""

    def __init__(self, inputs: Inputs, packed: PackedInputs) -> None:
        self._inputs = inputs
        self._packed = packed
        self._edits = _Edits(inputs)
        self._original = self._edits.baseline
        self._numbers = {id(twin): number for number, twin in inputs.twins.items()}
        self._regions = list(inputs.regions)
        self._changed: dict[tuple[int, Aspect], Look] = {}
        self._clashes: set[int] = set()
        self._diverted: set[int] = set()
        self._frames: dict[Name, Any] = {}
        #: The step's versions of the variables that have a clash.
        self.copies: dict[Name, Any] = {}
        #: The user has changed what is linked to a resident. There is no private copy of that.
        self.spares_links = False
        _under_way.add(self._edits)

    @contextlib.contextmanager
    def applying(self, *, is_partial: bool) -> Iterator[None]:
        _under_way.discard(self._edits)
        others = list(_under_way) if is_partial else []
        for other in others:
            other.collect()
        try:
            yield
        finally:
            for other in others:
                other.start()

    def compare(self, reply: Reply) -> None:
        """Find the clashes that show before the reply is loaded. Call it first."""
        edits, inputs = self._edits, self._inputs
        edits.collect()
        linked_twins, linked_regions = inputs.linked
        linked = [*map(inputs.twins.get, range(1, linked_twins + 1))]
        linked += self._regions[:linked_regions]
        edited = edits.slots.keys() | edits.regions
        has_changes = bool(reply.patched or reply.memory)
        self.spares_links = has_changes and not edited.isdisjoint(map(id, linked))
        patched = {id(inputs.twins[number]) for number in (*reply.patched, *reply.replaced)}
        self._by_step = patched | {id(self._regions[index]) for index, _, _ in reply.memory}
        self._by_notebook = edited
        if not self._by_step:
            return
        self._changed = {(id(look[0]), look[1]): look for look in self._original.changed()}
        for key in edited and self._above_notebooks & self._above_steps:
            if any(self._is_clash(look) for look in self._looks.get(key, ())):
                self._clashes.add(key)
        self._clashes |= {id(inputs.twins[n]) for n in reply.replaced} & self._above_notebooks
        for index, offset, data in reply.memory:
            region = self._regions[index]
            if id(region) in edits.regions and index >= linked_regions:
                original = self._original_bytes(index)
                if region.has_moved() or merging.overlap(region, original, offset, data):
                    self._clashes.add(id(region))
        self._clashes -= {*map(id, linked)}
        if self._clashes:
            self.divert()

    def is_rebound(self, name: Name) -> bool:
        return name in self._edits.rebound

    def is_changed(self, name: Name) -> bool:
        value = self._inputs.values.get(name)
        return name in self._edits.changed_unsent or id(value) in self._above_notebooks

    def changed_by_step(self, names: Iterable[Name]) -> list[Name]:
        """Those of the inputs that the step changed in place."""
        values = self._inputs.values
        return [name for name in names if name in values and id(values[name]) in self._above_steps]

    def merge(self, patch: Patch) -> Patch | None:
        """The patch to apply in its place, or None after a clash: then ``divert``."""
        function, twin, payload = patch
        key, aspect = id(twin), merging.ASPECTS.get(function)
        if not (self._changed or self._by_notebook) or key not in self._numbers:
            return patch
        ours = self._edits.slots.get(key, set())
        look = next((look for look in self._looks.get(key, ()) if look[1] is aspect), None)
        if look is None:
            is_clash = any(slot is WHOLE for _, slot in ours)
        else:
            theirs, old = merging.changed_by(payload, look), merging.old_slots(look) or {}
            replaced = old.values() if WHOLE in theirs else map(old.get, theirs)
            is_clash = (
                not ours.isdisjoint((aspect, slot) for slot in (WHOLE, *theirs))
                or (WHOLE in theirs and key in self._by_notebook)
                or not self._above_notebooks.isdisjoint(map(id, replaced))
            )
        if is_clash:
            self._clashes.add(key)
            return None
        is_shared = look is not None and (key, aspect) in self._changed
        return (function, twin, merging.merged(payload, look)) if look and is_shared else patch

    def merge_memory(self, index: int, offset: int, data: Any) -> Any:
        region = self._regions[index]
        is_shared = self._inputs.regions[index] is region and index >= self._inputs.linked[1]
        is_edited = id(region) in self._edits.regions or self._edits.baseline is not self._original
        if is_shared and is_edited:
            return merging.merged_memory(region, self._original_bytes(index), offset, data)
        return data

    @property
    def has_new_clashes(self) -> bool:
        return not self._clashes <= self._diverted

    def divert(self) -> None:
        """Point the reply at private copies of what has a clash."""
        inputs, (linked_twins, linked_regions) = self._inputs, self._inputs.linked
        spoilt = set(self._clashes)
        while True:  # a variable gets all of the step's changes, or none
            above = _closure(spoilt, self._parents)
            names = [name for name, value in inputs.values.items() if id(value) in above]
            below = _closure({id(inputs.values[name]) for name in names} | spoilt, self._children)
            if below & self._by_step <= spoilt:
                break
            spoilt |= below & self._by_step
        values, twins, regions = self._private
        self._diverted |= below
        for key in below & self._numbers.keys():
            if (number := self._numbers[key]) > linked_twins:
                inputs.twins[number] = twins[self._packed.twins[number - linked_twins - 1]]
        for index, region in enumerate(self._regions[linked_regions:], linked_regions):
            if id(region) in below:
                inputs.regions[index] = regions[index]
        for name in names:
            if name not in self.copies and merging.is_frame(values[name]):
                self._frames[name] = values[name].copy()
            self.copies[name] = values[name]

    def merge_frames(self) -> None:
        """Merge data frames by column, once the private copies have been patched."""
        merged: set[int] = set()
        for name, old in self._frames.items():
            ours = self._inputs.values[name]
            if id(ours) in merged or merging.merge_columns(old, ours, self.copies[name]):
                merged.add(id(ours))
                del self.copies[name]

    def _is_clash(self, look: Look) -> bool:
        """For an object with changes of both sides somewhere inside it."""
        if (old := merging.old_slots(look)) is None:
            return look[1] in (PICKLED, TENSOR)
        slots = self._edits.slots.get(id(look[0]), ())
        ours = [slot for aspect, slot in slots if aspect is look[1]]
        replaced = old.values() if any(slot is WHOLE for slot in ours) else map(old.get, ours)
        return not self._above_steps.isdisjoint(map(id, replaced))

    def _original_bytes(self, index: int) -> Any:
        return self._packed.pickled.blocks[index - self._inputs.linked[1]].data

    @functools.cached_property
    def _private(self) -> tuple[dict[Name, Any], dict[int, Any], list[Any]]:
        """The inputs as they were sent: by name, by their number in the pickle, and the regions."""
        inputs, packed = self._inputs, self._packed
        receiver = Receiver(inputs.namespace, False, inputs.regions[: inputs.linked[1]])
        receiver.handles = {target_of(each).resident.key: each for each in inputs.picker.handles}
        receiver.keeps_regions = True
        linked = [inputs.twins[number] for number in range(1, inputs.linked[0] + 1)]
        unpacker = Unpacker(packed.pickled, receiver, linked)
        for _ in (target for link in packed.links for target in link.targets):
            unpacker.load()
        values = {name: unpacker.load() for name in packed.names}
        unpacker.disarm_finalizers()
        return values, unpacker.memo.copy(), receiver.regions

    @functools.cached_property
    def _looks(self) -> dict[int, list[Look]]:
        looks = collections.defaultdict(list)
        for look in self._original.looks():
            looks[id(look[0])].append(look)
        return looks

    @functools.cached_property
    def _children(self) -> dict[int, set[int]]:
        """What each twin referred to when the step started."""
        children, twins = {}, self._original.by_id
        index = RegionIndex(self._regions)
        for key, looks in self._looks.items():
            parts = [part for look in looks for part in look[2]]
            if type(twin := twins[key]) is FunctionType:
                parts += twin.__closure__ or ()
            found = map(index.find, links.spans_of([twin]) if hasattr(type(twin), "shape") else ())
            children[key] = {id(part) for part in parts if id(part) in twins}
            children[key] |= {id(self._regions[at[0]]) for at in found if at}
        return children

    @functools.cached_property
    def _parents(self) -> dict[int, set[int]]:
        parents = collections.defaultdict(set)
        for parent, children in self._children.items():
            for child in children:
                parents[child].add(parent)
        return parents

    @functools.cached_property
    def _above_notebooks(self) -> set[int]:
        return self._by_notebook and _closure(self._by_notebook, self._parents)

    @functools.cached_property
    def _above_steps(self) -> set[int]:
        return self._by_step and _closure(self._by_step, self._parents)


def _closure(start: set[int], edges: dict[int, set[int]]) -> set[int]:
    reached, pending = set(start), list(start)
    while pending:
        new = edges.get(pending.pop(), set()) - reached
        reached |= new
        pending += new
    return reached
