"""What the two sides of a ``%%step`` cell say to each other about its variables."""

from __future__ import annotations

from typing import Any, NamedTuple

from .handles import Resident
from .packing import Parcel
from .process import Change
from .randomness import States
from .usage import Usage

#: A region's address and size in the notebook.
MemoryKey = tuple[int, int]


class LinkOffer(NamedTuple):
    token: str
    #: Numbers of the step's twins, numbers in the reply's memo, and indices of regions.
    twins: list[int]
    packed: list[int]
    regions: list[int]


class LinkUpdate(NamedTuple):
    token: str
    #: Of the objects that become the step's twins, and among those, of each patch's target.
    positions: list[int]
    targets: list[int]
    memory: list[tuple[int, int, Any]]
    #: Of the link's residents.
    keys: list[int]


class Shipment(NamedTuple):
    links: list[LinkUpdate]
    #: The links' patches, then a ``(name, value)`` for each name.
    parcel: Parcel
    names: list[str]
    #: The numbers of the sender's twins.
    twins: list[int]
    #: For the blocks without data, by index.
    keys: dict[int, MemoryKey]
    #: The numbers of the twins that are handles in the notebook, of this worker and of others.
    borrowed: list[int]
    copied: list[int]


class Request(NamedTuple):
    token: str
    process_state: Any
    #: None asks for fresh seeds.
    random_states: States | None
    shipment: Shipment
    #: Names that the cell mentions and the notebook lacks.
    absent: list[str]
    is_everything: bool
    imports: list[str]


class MemoryQuestion(NamedTuple):
    """Answered with ``(offset, bytes)`` for each part that differs from the digests."""

    key: MemoryKey
    digests: list[bytes] | None


class NameQuestion(NamedTuple):
    """Answered with a ``Shipment``, or None if the notebook has no such name."""

    name: str


class Reply(NamedTuple):
    #: The patches, then a copy of each replaced twin, each bound value, and the result.
    parcel: Parcel
    #: The numbers of the twins that its memo starts with. The new residents follow them.
    twins: list[int]
    residents: list[Resident]
    #: Region, offset and bytes.
    memory: list[tuple[int, int, Any]]
    #: The number of each patch's target.
    patched: list[int]
    replaced: list[int]
    bound: list[str]
    deleted: list[str]
    #: New descriptions for residents that the cell used, by key.
    descriptions: dict[int, tuple[str, Usage]]
    imports: list[str]
    process_change: Change | None
    random_states: States | None
    link: LinkOffer | None
