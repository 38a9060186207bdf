"""The public session: the core's, with adapters and worker devices."""

from __future__ import annotations

from ..adapters import registry
from ..core.durations import Duration
from ..core.session import BaseSession


class Session(BaseSession):
    """Owns steps and devices. ``timeout`` is the default for each step; 0 means never.

    ``grace`` is how long work may clean up after a timeout or ``close()`` before it is forced,
    and ``shield_limit`` how long those wait for a ``shield()``.
    """

    __module__ = "nbcancel"

    def __init__(
        self, timeout: Duration | None = None, *, grace: Duration = 2, shield_limit: Duration = 60
    ) -> None:
        super().__init__(timeout, grace=grace, shield_limit=shield_limit)
        registry.acquire()

    def _release(self) -> None:
        super()._release()
        registry.release()
