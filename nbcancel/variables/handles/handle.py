"""What a notebook holds in place of a value that stays in a worker, and how a job uses that."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

from nbcancel.cancel import DeviceLost
from nbcancel.steps import Holder
from nbcancel.variables.modules.used_names import Usage
from nbcancel.variables.pickling.placeholders import BaseHandle
from nbcancel.variables.pickling.reducers.sides import RECEIVER, Reduced

from . import residents


@dataclass(slots=True, eq=False)
class HandleTarget:
    """What a handle stands for. It is apart, as a handle must refuse every public attribute."""

    resident: residents.Resident
    holder: Holder
    #: The ``Link`` that the handle keeps alive.
    link: Any = None

    def check(self) -> None:
        """Raise ``DeviceLost`` if the worker is gone."""
        if self.holder.lost is not None:
            raise self.refusal()

    def refusal(self, kind: type[Exception] = TypeError) -> Exception:
        name, device, lost = self.resident.name, self.holder.device, self.holder.lost
        if lost is not None:
            if note_told := getattr(self.holder, "loss_was_told", None):
                note_told()
            return DeviceLost(
                f"{name} lived on {device} and is gone: {lost.rstrip('.')}. "
                "Run the step that made it again."
            )
        magic = "%%step" if device == "cpu" else f"%%step --device {device}"
        return kind(
            f"{name} stays on {device} because {self.resident.reason}: "
            f"use it in a {magic} cell, or copy its data here with .fetch()"
        )


class Handle(BaseHandle):
    """A value that stays in a worker. Steps on that device use the real value under this name."""

    __slots__ = ("__weakref__", "_target")

    def __init__(self, resident: residents.Resident, holder: Holder) -> None:
        self._target = HandleTarget(resident, holder)
        holder.residents[resident.key] = resident.name
        weakref.finalize(self, _release, holder, resident.key).atexit = False

    def fetch(self) -> Any:
        """A copy of the value as host data: an array, a CPU tensor, a model's weights."""
        self._target.check()
        key, name = self._target.resident[:2]
        return self._target.holder.call(f"fetch {name}", residents.fetch, key, name)

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        return self._target.refusal(kind)

    def __repr__(self) -> str:
        resident, holder = self._target.resident, self._target.holder
        where = f"on {holder.device}" if holder.lost is None else f"lost ({holder.lost})"
        return f"<Handle {resident.name} {where}: {resident.description}>"

    def __reduce__(self) -> NoReturn:
        self._refuse()

    __copy__ = __reduce__


def target_of(handle: Handle) -> HandleTarget:
    return handle._target


def _release(holder: Holder, key: int) -> None:
    if holder.lost is None:
        holder.residents.pop(key, None)
        holder.post(residents.release, key)


class WorkerPicker:
    """Picks a job's worker: that of the first handle on its device. Others' values are copied."""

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
        (target := target_of(handle)).check()
        holder, resident = target.holder, target.resident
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
