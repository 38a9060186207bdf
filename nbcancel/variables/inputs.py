"""Packs the notebook's variables that a cell may use."""

from __future__ import annotations

import itertools
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbcancel.cancel import DeviceLost, call_interruptibly

from . import bulk, cache, twins
from .borrowing import Borrower
from .handles import Handle, Unusable
from .links import Link
from .memory import Region, RegionIndex
from .messages import MemoryKey, Shipment
from .modules import origins
from .packing import Packer, Pickled, why_not
from .paths import ABSENT
from .places import Name
from .randomness import Streams
from .sending import Sender
from .usage import Usage

_HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+")
_MOST_TEXTS = 1000


class Unsent(Unusable):
    """In a worker, stands for a variable that stayed in the notebook."""

    __slots__ = ("_error",)

    def __init__(self, error: Exception) -> None:
        self._error = error

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        return type(self._error)(*self._error.args)

    def __repr__(self) -> str:
        raise self._refusal()

    def __reduce__(self) -> Any:
        return Unsent, (self._error,)


class Inputs:
    """Everything that the notebook has sent for one step."""

    def __init__(
        self,
        namespace: dict[str, Any],
        hidden: Callable[[str], bool],
        device: str | None,
        *,
        background: bool,
        defers_bulk: bool = False,
    ) -> None:
        self.namespace = namespace
        self.borrower = Borrower(device)
        #: Each name's value when it was sent.
        self.values: dict[Name, Any] = {}
        #: Those of them that stayed here.
        self.left_behind: list[str] = []
        self.libraries: set[str] = set()
        self.sender = Sender(namespace, device, seeds=not background)
        self.streams = Streams() if background else None
        self._twins: dict[int, Any] = {}
        self._deferred: dict[str, Any] | None = {} if defers_bulk else None
        self._bulk: Packer | None = None
        self._stand_ins: set[int] = set()
        self.regions: list[Region] = []
        self.on_request: dict[MemoryKey, Region] = {}
        self.usage = Usage()
        self.links: list[Link] = []
        #: How many of the first twins and regions come from those.
        self.linked = (0, 0)
        self._hidden = hidden
        self._background = background
        self._is_first = True

    @property
    def twins(self) -> dict[int, Any]:
        if packer := self._bulk:
            self._bulk, first = None, len(self._twins) + 1
            self._twins |= enumerate(bulk.twins_in(bulk.packed_by(packer, first)), first)
        return self._twins

    def ship_bulk(self) -> tuple[Pickled, list[str]] | None:
        """What ``ship`` has deferred. Raises ``NotPlain`` if it should not have."""
        deferred, self._deferred = self._deferred, None
        if not deferred:
            return None
        self._bulk = bulk.pack(self.namespace, deferred.values(), self._earlier())
        self.values.update(deferred.items())
        return self._bulk.seal(), list(deferred)

    def _earlier(self) -> list[Any]:
        """The twins that a later pickle may refer to. The worker has only stand-ins for some."""
        return [object() if n in self._stand_ins else twin for n, twin in self.twins.items()]

    def current(self, name: Name) -> Any:
        """What a variable or a module's attribute holds now."""
        if isinstance(name, str):
            return self.namespace.get(name, ABSENT)
        return name.read() if name.module in sys.modules else ABSENT

    def ship(self, usage: Usage) -> Shipment:
        """Raises if a name that is ``certain`` to be read cannot be sent."""
        failures: dict[str, Exception] = {}
        # A guess that saves starting again, which is what finding a module costs later.
        values = [self.namespace[name] for name in usage.reads if self._exists(name)]
        self.sender.needs_more([type(value).__module__ for value in values], usage)
        while not isinstance(attempt := self._attempt(usage, failures), Shipment):
            if attempt is None:
                continue
            name, error = attempt
            kind = type(self.namespace.get(name)).__name__
            if isinstance(error, MemoryError):
                error = MemoryError(
                    f"the variable {name!r} ({kind}) cannot be sent to a worker: {why_not(error)}. "
                    "Your variables are unchanged."
                )
            elif not isinstance(error, DeviceLost):
                error = pickle.PicklingError(
                    f"the variable {name!r} ({kind}) cannot be sent to a worker: {why_not(error)}. "
                    "Make it in a %%step cell, and it will stay there."
                )
            if name in usage.certain:
                raise error.with_traceback(None) from None
            failures[name] = error.with_traceback(None)
        return attempt

    def _wanted(self, usage: Usage) -> set[str]:
        if usage.everything:
            names = {name for name in list(self.namespace) if not _HISTORY.fullmatch(str(name))}
            return names | usage.names()
        return usage.names()

    def _exists(self, name: str) -> bool:
        return name in self.namespace and (name in ("In", "Out") or not self._hidden(name))

    def _attempt(
        self, usage: Usage, failures: dict[str, Exception]
    ) -> Shipment | tuple[str, Exception] | None:
        """The caller starts again after a failure, a new link, or a new module."""
        borrower = self.borrower
        borrower.handles.clear()
        is_first, sender = self._is_first, self.sender
        updates = [link.update(copy=self._background) for link in self.links] if is_first else []
        if is_first:
            self._twins = dict(enumerate((twin for _, some, _ in updates for twin in some), 1))
            self.regions = [region for link in self.links for region in link.regions]
            self.linked = (len(self.twins), len(self.regions))
        earlier = self._earlier()
        packer = Packer(
            self.namespace,
            is_outbound=True,
            keeps_views=True,
            twins=earlier,
            known_regions=RegionIndex(self.regions) if self.regions else None,
            known_region_count=len(self.regions),
            reduce_handle=borrower.reduce,
            copies=2,  # the worker holds the pickle, and what it makes of that
        )
        packer.uses(usage)
        for link, (_, _, patches) in zip(self.links, updates, strict=False):
            packer.uses(link.usage)
            _dump_patches(packer, link, patches)
        if (places := sender.dump(packer)) is None:
            return None
        values: dict[Name, Any] = {**places}  # type: ignore[dict-item]
        left_behind: list[str] = []
        unsent: dict[int, tuple[Unsent, Any]] = {}

        def leave_behind(name: str, error: Exception) -> None:
            values[name] = self.namespace[name]
            stand_in = Unsent(error)
            unsent[id(stand_in)] = (stand_in, values[name])
            left_behind.append(name)
            packer.dump(stand_in)

        seen = {name for name in self.values if isinstance(name, str)}
        while names := self._wanted(packer.usage) - seen:
            seen |= names
            for name in sorted(filter(self._exists, names)):
                if name in ("In", "Out") and name not in packer.usage.reads:
                    continue
                if name in failures:
                    leave_behind(name, failures[name])
                    continue
                value = self.namespace[name]
                try:
                    if self._deferred is not None and bulk.seems_plain(value):
                        self._deferred[name] = value
                    else:
                        values[name] = value
                        call_interruptibly(packer.dump_checked, value)
                except Exception as error:
                    return name, error.with_traceback(None)  # which would keep the pickle alive
                for text in _texts_in(value):
                    packer.usage.add_text(text)
            packer.uses(borrower.usage)
            links = {
                handle._link for handle in borrower.handles if handle._holder is borrower.holder
            }
            if is_first and (new := links - {None, *self.links}):
                self.links += new
                return None
        if sender.needs_more(packer.met, packer.usage, bool(borrower.handles)):
            return None
        for name in sorted(filter(self._exists, packer.usage.binds - seen)):
            leave_behind(
                name, NameError(f"{name!r} was not sent to the worker: name it in the cell")
            )
        if self.streams:
            packer.dump(self.streams.seeds_for(packer.generators))
        self._is_first = False
        self.libraries |= {*filter(origins.is_library, packer.met), *sender.imports}
        self.libraries |= packer.usage.packages
        self.left_behind += left_behind
        self.usage.add(packer.usage)
        self.values |= values
        shipment = self._finish(packer, list(values), len(earlier), unsent)
        return shipment._replace(links=[update for update, _, _ in updates])

    def _finish(
        self, packer: Packer, names: list[Name], earlier: int, unsent: dict[int, tuple[Unsent, Any]]
    ) -> Shipment:
        sent = self.sender.finish(packer.met, packer.usage)
        found = twins.of_packer(packer, earlier + 1)
        parcel = packer.seal(copy=self._background)
        keys = {}
        for index, region in enumerate(packer.regions):
            if region.size >= cache.SMALLEST and region.shared and not self._background:
                keys[index] = key = (region.start, region.size)
                self.on_request[key] = region
                parcel.blocks[index] = parcel.blocks[index]._replace(data=None)
        borrowed: list[int] = []
        copied: list[int] = []
        for number, twin in found.items() if self.borrower.handles else ():
            if type(twin) is Handle:
                (borrowed if twin._holder is self.borrower.holder else copied).append(number)
        for twin in found.values():
            # Numbered afresh, in the same way on both sides.
            self.twins[len(self.twins) + 1] = unsent[id(twin)][1] if id(twin) in unsent else twin
            if id(twin) in unsent:
                self._stand_ins.add(len(self.twins))
        self.regions += packer.regions
        return Shipment([], parcel, names, sent, list(found), keys, borrowed, copied)


def _dump_patches(packer: Packer, link: Link, patches: list[Any]) -> None:
    try:
        for function, _, payload in patches:
            packer.dump((function, payload))
    except Exception as error:
        names = ", ".join(sorted(handle._resident.name for handle in link.handles))
        raise pickle.PicklingError(
            f"a value that {names} refers to can no longer be sent to its worker: {why_not(error)}"
        ) from None


def _texts_in(value: Any) -> Iterable[str]:
    """Texts that the cell may hand to ``eval`` or ``query``."""
    if type(value) is str:
        return [value]
    if type(value) in (list, tuple, dict):
        items = itertools.islice(value.values() if type(value) is dict else value, _MOST_TEXTS)
        return [item for item in items if type(item) is str and len(item) < 1000]
    return []
