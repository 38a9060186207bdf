"""Three-way merges: what the notebook and a background step each did to one object.

A container or an ordinary object consists of *slots*: its keys, positions, members or attributes.
Changes to different slots merge. Any other object is a single slot, ``WHOLE``.
"""

from __future__ import annotations

import collections
import sys
from typing import Any

from nbcancel.variables.modules.paths import ABSENT
from nbcancel.variables.objects import ATOMS, attributes_of, set_attributes
from nbcancel.variables.pickling.reducers import classes
from nbcancel.variables.pickling.regions import CHUNK, Region

from . import patching
from .baseline import ATTRIBUTES, CLASS, CONTENTS, Look, unflat

WHOLE = object()
Slots = dict[Any, Any]

#: The aspect that each kind of patch with slots is about.
ASPECTS = {patching.set_contents: CONTENTS, set_attributes: ATTRIBUTES, patching.set_class: CLASS}


def is_same(one: Any, other: Any) -> bool:
    """Whether they are one object or equal atoms, as atoms come back as copies."""
    is_atom = type(one) is type(other) and type(one) in ATOMS
    return one is other or (is_atom and (one == other or (one != one and other != other)))


def old_slots(look: Look) -> Slots | None:
    twin, aspect, objects, _ = look
    if aspect in (ATTRIBUTES, CLASS):
        return unflat(objects)
    if aspect is not CONTENTS or isinstance(twin, bytearray):
        return None
    pairs = zip(objects[::2], objects[1::2], strict=False)
    return _slots(twin, list(pairs) if isinstance(twin, dict) else objects)


def _slots(container: Any, contents: list[Any]) -> Slots:
    if isinstance(container, dict):
        return dict(contents)
    return dict.fromkeys(contents) if isinstance(container, set) else dict(enumerate(contents))


def _differing(container: Any, old: Slots, new: Slots) -> set[Any]:
    if isinstance(container, list | collections.deque):  # what is appended takes nobody's slot
        has_shrunk = len(new) < len(old)
        return {WHOLE} if has_shrunk else {at for at in old if not is_same(old[at], new[at])}
    return {key for key in (*old, *new) if not is_same(old.get(key, ABSENT), new.get(key, ABSENT))}


def changed_here(look: Look) -> set[Any]:
    """The slots that differ from what the look remembers."""
    twin, aspect, _, _ = look
    if (old := old_slots(look)) is None:
        return {WHOLE}
    if aspect is CONTENTS:
        return _differing(twin, old, _slots(twin, patching.contents_of(twin)))
    now = classes.attributes_of(twin) if aspect is CLASS else attributes_of(twin)
    return _differing(None, old, now)


def changed_by(payload: Any, look: Look) -> set[Any]:
    """The slots that a patch with this payload changes."""
    twin, aspect, _, _ = look
    if (old := old_slots(look)) is None:
        return {WHOLE}
    if aspect is CONTENTS:
        return _differing(twin, old, _slots(twin, payload))
    return {*payload[0], *payload[1]}


def merged(payload: Any, look: Look) -> Any:
    """The payload that changes only the step's slots. Where both changed one, the step wins."""
    twin, aspect, _, _ = look
    keys, old = changed_by(payload, look), old_slots(look)
    if aspect is not CONTENTS or old is None or WHOLE in keys | changed_here(look):
        return payload
    ours, theirs = _slots(twin, patching.contents_of(twin)), _slots(twin, payload)
    ours = {key: value for key, value in ours.items() if key in theirs or key not in keys}
    ours |= {key: value for key, value in theirs.items() if key in keys}
    if isinstance(twin, dict | set):
        return list(ours.items() if isinstance(twin, dict) else ours)
    return [*ours.values(), *payload[len(old) :]]


def _arrays(*buffers: Any) -> list[Any]:
    import numpy

    return [numpy.frombuffer(buffer, numpy.uint8) for buffer in buffers]


def _changed_elements(region: Region, offset: int, old: Any, new: Any) -> Any:
    """For each byte, whether the element that it belongs to differs."""
    import numpy

    size = max(getattr(root, "itemsize", 8) for root in region.roots)
    before = offset % size
    differs = numpy.pad(old != new, (before, -(before + len(old)) % size))
    return differs.reshape(-1, size).any(axis=1).repeat(size)[before : before + len(old)]


def overlap(region: Region, original: Any, offset: int, written: Any) -> bool:
    """Whether the step has written an element that the notebook has written too."""
    old, ours, theirs = _arrays(original, region.view(), written)
    for at in range(0, len(theirs), CHUNK):
        new = theirs[at : at + CHUNK]
        here = slice(offset + at, offset + at + len(new))
        written_here = old[here] != ours[here]
        if (_changed_elements(region, here.start, old[here], new) & written_here).any():
            return True
    return False


def merged_memory(region: Region, original: Any, offset: int, written: Any) -> Any:
    """The step's bytes, with the notebook's wherever the step left an element as it was."""
    old, ours, theirs = _arrays(original, region.view(), written)
    result = ours[offset : offset + len(theirs)].copy()
    for at in range(0, len(theirs), CHUNK):
        new = theirs[at : at + CHUNK]
        mask = _changed_elements(region, offset + at, old[offset + at :][: len(new)], new)
        result[at : at + CHUNK][mask] = new[mask]
    return result


def is_frame(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("pandas"), "DataFrame", None)


def merge_columns(old: Any, ours: Any, theirs: Any) -> bool:
    """Give our data frame the columns that the step set, unless that costs a change of ours."""

    def changed(frame: Any) -> list[Any]:
        return [name for name in frame if name not in old or not frame[name].equals(old[name])]

    for frame in (ours, theirs):
        has_all = frame.columns.is_unique and old.columns.isin(frame.columns).all()
        if not (has_all and frame.index.identical(old.index) and frame.attrs == old.attrs):
            return False
    names = changed(theirs)
    if not names or set(names) & set(changed(ours)):
        return False
    for name in names:
        ours[name] = theirs[name]
    return True
