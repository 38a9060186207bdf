"""The threads, processes and tasks that a scope's work started."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .scope import Scope


def settle(scope: Scope) -> None:
    """Wait until what a cancelled, closed scope started is gone, and report what is not."""


async def settle_async(scope: Scope) -> None:
    """``settle`` for a scope whose event loop must keep running meanwhile."""
