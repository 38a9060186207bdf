"""What a notebook holds in place of a value that stays in a worker."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, NoReturn

from nbcancel.cancel import DeviceLost
from nbcancel.steps import Holder

from .usage import Usage


class Resident(NamedTuple):
    """What a worker tells about a value that it keeps."""

    key: int
    name: str
    description: str
    reason: str
    #: The notebook's globals that using the value may need, as a jitted function does.
    usage: Usage


class Unusable:
    """Stands in for a value that is elsewhere. Whatever is done with it raises ``_refusal()``."""

    __slots__ = ()

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        raise NotImplementedError

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._refusal()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # a probe by IPython, NumPy or pickle
            raise AttributeError(name)
        raise self._refusal(AttributeError)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise self._refusal(AttributeError)
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex):
            raise self._refusal()
        return self is other

    __hash__ = object.__hash__

    def __format__(self, spec: str) -> str:
        return self._refuse() if spec else repr(self)


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_OTHERS = (
    "call len iter next contains getitem setitem delitem bool int float complex index round "
    "neg pos abs invert lt le gt ge enter exit await aiter array fspath"
)
for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(Unusable, f"__{_name}__", Unusable._refuse)


class Handle(Unusable):
    """A value that stays in a worker. Steps on that device use the real value under this name."""

    __slots__ = ("__weakref__", "_holder", "_link", "_resident")

    def __init__(self, resident: Resident, holder: Holder) -> None:
        from .residents import release

        self._resident = resident
        self._holder = holder
        self._link: Any = None
        holder.residents[resident.key] = resident.name
        weakref.finalize(self, _release, holder, release, resident.key).atexit = False

    def fetch(self) -> Any:
        """A copy of the value as host data: an array, a CPU tensor, a model's weights."""
        from .residents import fetch

        self._check()
        name = self._resident.name
        return self._holder.call(f"fetch {name}", fetch, self._resident.key, name)

    def _check(self) -> None:
        if self._holder.lost is not None:
            raise self._refusal()

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        name, device, lost = self._resident.name, self._holder.device, self._holder.lost
        if lost is not None:
            getattr(self._holder, "loss_was_told", str)()
            return DeviceLost(
                f"{name} lived on {device} and is gone: {lost.rstrip('.')}. "
                "Run the step that made it again."
            )
        magic = "%%step" if device == "cpu" else f"%%step --device {device}"
        return kind(
            f"{name} stays on {device} because {self._resident.reason}: "
            f"use it in a {magic} cell, or copy its data here with .fetch()"
        )

    def __repr__(self) -> str:
        resident, holder = self._resident, self._holder
        where = f"on {holder.device}" if holder.lost is None else f"lost ({holder.lost})"
        return f"<Handle {resident.name} {where}: {resident.description}>"

    def __copy__(self) -> NoReturn:
        self._refuse()

    def __reduce__(self) -> NoReturn:
        self._refuse()


def _release(holder: Holder, release: Any, key: int) -> None:
    if holder.lost is None:
        holder.residents.pop(key, None)
        holder.post(release, key)
