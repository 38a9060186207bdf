"""Calls from the core into what is built on it. Each is set when that module is imported."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .scope import Scope

# The adapters' registry, for where there is no session. `acquire` and `release` must be paired.
acquire: Callable[[], None]
release: Callable[[], None]
are_on: Callable[[], bool]

# Families.
owned_work_here: Callable[[], Scope | None]
note_waits: Callable[[Scope, list[FrameType]], None]
