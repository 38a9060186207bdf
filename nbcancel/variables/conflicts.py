"""Keeps a background step from overwriting what the user has changed since it started."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .inputs import Inputs
from .memory import RegionIndex
from .messages import Reply, Shipment
from .packing import Unpacker
from .receiver import Receiver
from .residents import ATOMS
from .signatures import Signer

_MISSING = object()


@dataclass
class _Start:
    """One variable, as it was."""

    digest: bytes | None
    #: The numbers of the twins that it reaches, and the indices of their regions.
    twins: set[int] = field(default_factory=set)
    regions: set[int] = field(default_factory=set)


class Conflicts:
    def __init__(self, inputs: Inputs, shipment: Shipment) -> None:
        self._inputs = inputs
        self._shipment = shipment
        self._signer = Signer(inputs.namespace)
        # A name may be bound in a way that the cell's text does not show.
        self._identities = {name: id(value) for name, value in list(inputs.namespace.items())}
        self._starts: dict[str, _Start] = {}
        numbers = {id(twin): number for number, twin in inputs.twins.items()}
        regions = RegionIndex(inputs.regions)
        for name, value in inputs.values.items():
            start = self._starts[name] = _Start(self._digest(value))
            if start.digest is not None:
                reached = self._signer.memo.copy().keys() & numbers.keys()
                start.twins = {numbers[key] for key in reached}
                start.regions = {at[0] for span in self._signer.spans if (at := regions.find(span))}
        self._linked = list(inputs.twins.values())[: inputs.linked[0]]
        self._linked_digest = self._digest(self._linked)
        #: The user has changed what is linked to a resident. There is no private copy of that.
        self.spares_links = False
        self._signer.digest(None)  # lets go of the last value

    def _digest(self, value: Any) -> bytes | None:
        try:
            return None if type(value) in ATOMS else self._signer.digest(value)
        except Exception:
            return None

    def is_rebound(self, name: str) -> bool:
        now = self._inputs.namespace.get(name, _MISSING)
        if name in self._inputs.values:
            return now is not self._inputs.values[name]
        return self._identities.get(name, id(_MISSING)) != id(now)

    def is_changed(self, name: str) -> bool:
        start = self._starts.get(name)
        return start is not None and start.digest != self._digest(self._inputs.values[name])

    def changed_by_step(self, reply: Reply) -> list[str]:
        patched, written = {*reply.patched, *reply.replaced}, {at[0] for at in reply.memory}
        return [
            name
            for name, start in self._starts.items()
            if start.twins & patched or start.regions & written
        ]

    def divert(self, reply: Reply) -> dict[str, Any]:
        """Point the reply at private copies of the variables that both sides changed in place."""
        if self._linked and (reply.patched or reply.memory):
            self.spares_links = self._digest(self._linked) != self._linked_digest
        candidates = self.changed_by_step(reply)
        patched, written = {*reply.patched, *reply.replaced}, {at[0] for at in reply.memory}
        names = [name for name in candidates if self.is_changed(name)]
        twins: set[int] = set()
        regions: set[int] = set()
        for name in names:  # grows: a variable gets all of the step's changes, or none
            twins |= self._starts[name].twins
            regions |= self._starts[name].regions
            names += [
                other
                for other in candidates
                if other not in names
                and (
                    self._starts[other].twins & twins & patched
                    or self._starts[other].regions & regions & written
                )
            ]
        if not names:
            return {}
        inputs, shipment = self._inputs, self._shipment
        linked_twins, linked_regions = inputs.linked
        receiver = Receiver(inputs.namespace, False, inputs.regions[:linked_regions])
        receiver.handles = {handle._resident.key: handle for handle in inputs.borrower.handles}
        receiver.keeps_regions = True
        unpacker = Unpacker(shipment.parcel, receiver, self._linked)
        for _ in (target for link in shipment.links for target in link.targets):
            unpacker.load()
        copies = dict(unpacker.load() for _ in shipment.names)
        memo = unpacker.memo.copy()
        for number in twins:
            if number > linked_twins:
                inputs.twins[number] = memo[shipment.twins[number - linked_twins - 1]]
        for index in regions:
            inputs.regions[index] = receiver.regions[index]
        return {name: copies[name] for name in names}
