"""What the two sides of a ``%%step`` cell say to each other about its variables."""

from __future__ import annotations

from typing import Any, NamedTuple

from .handles import Resident
from .packing import Pickled
from .places import Name, Place
from .process import Change
from .sending import Sent
from .state import State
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
    #: The links' patches, the value of each name, and for a background step its ``Seeds``.
    parcel: Pickled
    #: The places first.
    names: list[Name]
    sent: Sent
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
    is_background: bool
    #: For a setup cell that is run again: the places in which each worker has its own value.
    own_places: list[Place] | None
    shipment: Shipment
    #: The large plain containers, in a pickle of their own (see ``bulk``), and their names.
    bulk: tuple[Pickled, list[str]] | None
    #: Names that the cell mentions and the notebook lacks.
    absent: list[str]
    is_everything: bool
    #: The modules that the cell uses, or None if that cannot be told.
    libraries: list[str] | None
    imports: list[str]


class MemoryQuestion(NamedTuple):
    """Answered with ``(offset, bytes)`` for each part that differs from the digests."""

    key: MemoryKey
    digests: list[bytes] | None


class NameQuestion(NamedTuple):
    """Answered with a ``Shipment``, or None if the notebook has no such name."""

    name: str


class Reply(NamedTuple):
    #: The patches, a copy of each replaced twin, each name's and place's value, and the result.
    parcel: Pickled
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
    #: The plain settings that changed, and the modules that the step was the first to load.
    state: State
    places: list[Place]
    #: The places whose new values stay in the worker.
    kept: list[Place]
    notes: list[str]
    link: LinkOffer | None
