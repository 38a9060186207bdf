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
from .saved import SavedResidents, holder_now

_by_key: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


@dataclass(slots=True, eq=False)
class HandleTarget:
    """What a handle stands for. It is apart, as a handle must refuse every public attribute."""

    resident: residents.Resident
    first_holder: Holder
    #: The ``Link`` that the handle keeps alive.
    link: Any = None

    @property
    def holder(self) -> Holder:
        return holder_now(self.first_holder, self.resident.key)

    def is_with(self, holder: Holder) -> bool:
        """Whether ``holder`` has the value, or had it and has passed it on."""
        return holder_now(holder, self.resident.key) is self.holder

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
                f"{name} was only on {device} and is gone: {lost.rstrip('.')}. "
                "Run the cell that made it again."
            )
        if isinstance(self.holder, SavedResidents):
            try:
                self.holder.find_device(name)
            except DeviceLost as error:
                return kind(str(error))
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
        self._target.holder.residents[resident.key] = resident.name
        _by_key[resident.key] = self
        weakref.finalize(self, _release, holder, resident.key).atexit = False

    def fetch(self) -> Any:
        """A copy of the value as host data: an array, a CPU tensor, a model's weights."""
        self._target.check()
        key, name = self._target.resident[:2]
        if isinstance(holder := self._target.holder, SavedResidents):
            return holder.fetch(key)
        return holder.call(f"fetch {name}", residents.fetch, key, name)

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        return self._target.refusal(kind)

    def __repr__(self) -> str:
        resident, holder = self._target.resident, self._target.holder
        where = f"on {holder.device}" if holder.lost is None else f"lost ({holder.lost})"
        if isinstance(holder, SavedResidents) and not holder.lost:
            where = f"saved from {holder.device}"
        return f"<Handle {resident.name} {where}: {resident.description}>"

    def __reduce__(self) -> NoReturn:
        self._refuse()

    __copy__ = __reduce__


def target_of(handle: Handle) -> HandleTarget:
    return handle._target


def with_key(key: int) -> Handle | None:
    return _by_key.get(key)


def all_handles() -> list[Handle]:
    return [each for reference in _by_key.valuerefs() if (each := reference()) is not None]


def _release(holder: Holder, key: int) -> None:
    if (holder := holder_now(holder, key)).lost is None:
        holder.residents.pop(key, None)
        holder.post(residents.release, key)


class WorkerPicker:
    """Picks a job's worker: that of the first handle on its device. Others' values are copied."""

    def __init__(self, device: str | None) -> None:
        self.holder: Holder | None = None
        self.handles: list[Handle] = []
        #: The keys of those whose values the job gets as they are, and not as copies.
        self.own_keys: set[int] = set()
        #: By key, those of them that the worker has yet to load.
        self.saved: dict[int, HandleTarget] = {}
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
        if saved := holder if isinstance(holder, SavedResidents) else None:
            holder = saved.destination(resident.name, self.holder)
        if self.holder is None and self._may_run_in(holder):
            self.holder = holder
        if holder is self.holder:
            self.own_keys.add(resident.key)
            if saved:
                self.saved[resident.key] = target
            return residents.lookup, (RECEIVER, resident.key)
        if handle not in self._copies:
            if saved:
                saved.find_device(resident.name).restore(holder, target)
            where = (resident.key, resident.name, holder.device)
            self._copies[handle] = holder.call(f"copy {resident.name}", residents.export, *where)
        return residents.adopt, (RECEIVER, self._copies[handle])
