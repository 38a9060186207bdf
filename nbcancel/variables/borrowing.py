"""Decides, from the handles that a job uses, which worker it must run in."""

from __future__ import annotations

from typing import Any

from nbcancel.steps import Holder

from . import residents
from .handles import Handle
from .receiver import RECEIVER, Reduced
from .usage import Usage


class Borrower:
    """The first handle on the job's device picks the worker. Other workers' values are copied."""

    def __init__(self, device: str | None) -> None:
        self.holder: Holder | None = None
        self.handles: list[Handle] = []
        self.usage = Usage()
        self._device = device
        self._copies: dict[Handle, Any] = {}

    def _may_run_in(self, holder: Holder) -> bool:
        serves = getattr(holder, "serves", None)  # a group's name, such as "cluster"
        return self._device in (None, holder.device) or bool(serves and serves(self._device))

    def reduce(self, handle: Handle) -> Reduced:
        handle._check()
        holder, resident = handle._holder, handle._resident
        self.handles.append(handle)
        self.usage.add(resident.usage)
        if self.holder is None and self._may_run_in(holder):
            self.holder = holder
        if holder is self.holder:
            return residents.lookup, (RECEIVER, resident.key)
        if handle not in self._copies:
            where = (resident.key, resident.name, holder.device)
            self._copies[handle] = holder.call(f"copy {resident.name}", residents.export, *where)
        return residents.adopt, (RECEIVER, self._copies[handle])
