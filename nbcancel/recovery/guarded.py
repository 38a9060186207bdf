"""What a rescue needs to know about the running cell, and needs from the extension."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from nbcancel.cancel import BlockScope
from nbcancel.steps import Step

from .salvage import Baseline
from .snapshot import Snapshot
from .stuck import StuckWatch

if TYPE_CHECKING:
    from nbcancel.devices.session import Session


class Host(Protocol):
    """What the extension does for a rescue."""

    def session(self) -> Session: ...
    def wants_snapshots(self) -> bool: ...
    def after_resuming(self) -> None: ...
    def after_reconnecting(self) -> None: ...
    def before_leaving(self) -> None: ...
    def bring_in_results(self) -> None: ...
    def state_to_carry(self) -> dict[str, Any]: ...


@dataclass
class Guarded:
    """The cell that is running on the main thread."""

    step: Step
    scope: BlockScope
    raw_cell: str
    session: Session
    baseline: Baseline
    request: tuple[Any, Any]
    number: int
    snapshot: Snapshot | None = None
    why_no_snapshot: str = "NbCancel.snapshot is off"
    watch: StuckWatch = field(default_factory=StuckWatch)
    attempt: threading.Lock = field(default_factory=threading.Lock)

    @property
    def why_carried(self) -> str | None:
        if self.snapshot is None:
            return f"there is no snapshot, as {self.why_no_snapshot}"
        if not self.snapshot.is_alive:
            return "the snapshot has ended, as it does when memory runs short"
        return self.snapshot.cannot_resume
