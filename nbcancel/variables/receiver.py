"""What a pickle of ours can reach while it is being loaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .memory import Region


@dataclass(slots=True)
class Receiver:
    #: The globals of the notebook's functions on this side.
    namespace: dict[str, Any]
    #: In a worker, a class that is already known follows the sender's; in a kernel it is kept.
    is_worker: bool
    regions: list[Region] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)
    #: Small arrays stay in their regions too, as the regions will be written to.
    keeps_regions: bool = False
    #: By key, for a notebook that loads what it had packed for a worker.
    handles: dict[int, Any] | None = None
    undo: list[Callable[[], object]] = field(default_factory=list)

    def locate(self, place: int | tuple[int, int]) -> tuple[Region, int]:
        index, offset = self.places[place] if isinstance(place, int) else place
        return self.regions[index], offset


class _TheReceiver:
    """Among a reducer's arguments, it stands for the ``Receiver`` on the other side."""


RECEIVER: Any = _TheReceiver()

#: What ``__reduce__`` returns.
Reduced = tuple[Any, ...]
