"""What the two sides of a ``%%step`` cell say to each other about its variables."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbcancel.variables.handles.residents import Resident
from nbcancel.variables.modules.used_names import Usage
from nbcancel.variables.pickling.packing import Pickled
from nbcancel.variables.settings.store import Name, Place
from nbcancel.variables.state.process_state import ProcessChange
from nbcancel.variables.state.selection import PlainState
from nbcancel.variables.state.state_sender import SentState
from nbcancel.variables.state.worker_state import WantedState

#: A region's address and size in the notebook.
MemoryKey = tuple[int, int]


class LinkOffer(NamedTuple):
    """A new link, as the worker proposes it."""

    token: str
    #: Numbers of the step's twins, numbers in the reply's memo, and indices of regions.
    twins: list[int]
    packed: list[int]
    regions: list[int]


class LinkUpdate(NamedTuple):
    """What the worker's end of a link lacks."""

    token: str
    #: Of the objects that become the step's twins, and among those, of each patch's target.
    positions: list[int]
    targets: list[int]
    memory: list[tuple[int, int, Any]]
    #: Of the link's residents.
    keys: list[int]


class PackedInputs(NamedTuple):
    """The variables and the state that a cell is sent."""

    links: list[LinkUpdate]
    #: The links' patches, the value of each name, and for a background step its ``Seeds``.
    pickled: Pickled
    #: The places first.
    names: list[Name]
    sent: SentState
    #: The numbers of the sender's twins.
    twins: list[int]
    #: For the blocks without data, by index.
    keys: dict[int, MemoryKey]
    #: The numbers of the twins that are handles in the notebook, of this worker and of others.
    borrowed: list[int]
    copied: list[int]


class Request(NamedTuple):
    """All that a worker needs to bind the variables of a cell."""

    token: str
    process_state: Any
    is_background: bool
    packed: PackedInputs
    #: The large plain containers, in a pickle of their own (see ``twins``), and their names.
    bulk: tuple[Pickled, list[str]] | None
    #: Names that the cell mentions and the notebook lacks.
    absent: list[str]
    is_everything: bool
    wanted: WantedState


class MemoryQuestion(NamedTuple):
    """Asks for a region. The answer is ``(offset, bytes)`` for each part that differs."""

    key: MemoryKey
    digests: list[bytes] | None


class NameQuestion(NamedTuple):
    """Asks for a variable. The answer is a ``PackedInputs``, or None if there is none."""

    name: str


class Reply(NamedTuple):
    """What the cell bound, deleted and changed."""

    #: The patches, a copy of each replaced twin, each name's and place's value, and the result.
    pickled: Pickled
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
    process_change: ProcessChange | None
    #: The plain settings that changed, and the modules that the step was the first to load.
    state: PlainState
    places: list[Place]
    #: The places whose new values stay in the worker.
    kept: list[Place]
    notes: list[str]
    link: LinkOffer | None
