"""Saves what an abandoned cell had bound or changed, before its process ends.

Invariant: it takes a second at most and leaves the snapshot its memory, small values go first, and
nothing is loaded until it is asked for, as loading may import a library.
"""

from __future__ import annotations

import io
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

import xxhash

from nbcancel._util import debug, describe_error, memory, suppress_and_log
from nbcancel.recovery.time_limit import run_with_timeout
from nbcancel.variables import Packer, Pickled, Receiver, Unpacker, used_names
from nbcancel.variables.archive import NotLoaded

_SECONDS = 0.9
# Roughly how fast bytes get to the snapshot, to tell beforehand what will not make it.
_BYTES_PER_SECOND = 400e6
# Of a value's pickle: one more here, and two as the snapshot receives it.
_COPIES = 3
# The newest salvage is always kept, and older ones up to this much in all.
_OLDER_BYTES = 16 * 2**20


class CellBaseline:
    """The namespace as a cell found it. It keeps no value alive but classes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._attributes: set[str] = set()
        values = namespace.copy()
        self._identities = dict(zip(values, map(id, values.values()), strict=True))
        # Both processes have these, so a salvaged instance keeps its class.
        self._classes = [value for value in values.values() if issubclass(type(value), type)]

    def candidates(self, source: str, hidden: Mapping[str, object]) -> list[str]:
        """The names that the cell has bound or may have changed, smallest value first."""
        everything = self.namespace.copy().items()
        values = {key: value for key, value in everything if key not in hidden and key[:2] != "__"}
        names = set(filter(self.is_rebound, values))
        used = used_names.of_source(source)
        self._attributes = {part for name in used.imports for part in name.split(".")}
        mentioned, seen = [*used.names(), *used.binds], set()
        while mentioned:
            if (name := mentioned.pop()) in values and name not in seen:
                seen.add(name)
                if type(values[name]) is FunctionType:
                    mentioned += used_names.of_function(values[name].__code__).names()
        return sorted(names | seen, key=lambda name: _rough_size(values[name]))

    def is_rebound(self, name: str) -> bool:
        return self._identities.get(name) != id(self.namespace.get(name))

    def pack(self, name: str, seconds: float) -> Pickled | Exception:
        """The value's pickle, or the reason why there is none after ``seconds``."""
        try:
            return run_with_timeout(seconds, self._pack, name) if seconds > 0 else TimeoutError()
        except Exception as error:
            debug("cannot pack %s: %s", name, describe_error(error))
            return error.with_traceback(None)

    def _pack(self, name: str) -> Any:
        if type(self.namespace[name]) is NotLoaded:  # packing it would load it
            raise pickle.PicklingError("it is not loaded yet")
        packer = Packer(
            self.namespace, is_outbound=True, keeps_views=False, twins=self._classes, copies=_COPIES
        )
        if self.is_rebound(name):  # so that `import a.b` brings `b` along
            packer.usage.attributes |= self._attributes
        packer.dump_checked(self.namespace[name])
        return packer.seal()

    def digest(self, name: str) -> bytes | None:
        """A hash of the value. A snapshot may lack the thread to release a lock that it needs."""
        packed = self.pack(name, _SECONDS / 2)
        return _measure(packed)[0] if isinstance(packed, Pickled) else None

    def unpack(self, packed: bytes) -> Any:
        receiver = Receiver(self.namespace, is_worker=False)
        pickled = pickle.loads(memoryview(packed)[packed.index(0) + 1 :])
        return Unpacker(pickled, receiver, self._classes).load()

    def save(
        self, names: list[str], old_digest: Callable[[str], object], send: Callable[..., None]
    ) -> list[str]:
        """``send`` each name and pickle that differs from the snapshot's. Returns those missed."""
        end, missed = time.monotonic() + _SECONDS, []
        for name in names:
            packed = self.pack(name, min(end - time.monotonic(), _SECONDS / 2))
            if not isinstance(packed, Pickled):
                # If it cannot be pickled at all, a change cannot be seen.
                if isinstance(packed, TimeoutError | MemoryError) or self.is_rebound(name):
                    missed.append(name)
                continue
            digest, size = _measure(packed)
            if name in self._identities and digest == old_digest(name):
                continue
            is_late = time.monotonic() + size / _BYTES_PER_SECOND > end
            if is_late or memory.would_be_fatal((_COPIES + 1) * size):
                missed.append(name)
            else:
                send(name, _labelled(type(self.namespace.get(name)), packed))
        return missed


class Salvaged(Mapping[str, Any]):
    """The values that were saved from one cell."""

    # All of this process. Weakly, as one that no step holds is out of the user's reach.
    _all: ClassVar[list[weakref.ref[Salvaged]]] = []

    def __init__(self, packed: dict[str, bytes], baseline: CellBaseline) -> None:
        self._values: dict[str, Any] = packed
        self._unloaded, self._baseline = set(packed), baseline
        #: The names whose values were given up to make room for a newer cell's.
        self.dropped: list[str] = []
        self._size = sum(map(len, packed.values()))
        kept = [older for reference in self._all if (older := reference())]
        while sum(older._size for older in kept) > _OLDER_BYTES:
            kept.pop(0)._drop()
        self._all[:] = map(weakref.ref, [*kept, self])

    def __getitem__(self, name: str) -> Any:
        if name in self._unloaded:
            self._values[name] = self._baseline.unpack(self._values[name])
            self._unloaded.discard(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<salvaged: {', '.join(self._values)}>"

    def is_loaded(self, name: str) -> bool:
        return name in self._values and name not in self._unloaded

    def type_name(self, name: str) -> str:
        """The name of a value's type, for which the value is not loaded."""
        value = self._values[name]
        return type(value).__name__ if self.is_loaded(name) else value[: value.index(0)].decode()

    def _drop(self) -> None:
        self.dropped, self._values = list(self._values), {}


def _labelled(kind: type, pickled: Pickled) -> bytes:
    """The name of the value's type, a zero byte, and the pickle."""
    file = io.BytesIO()
    file.write(kind.__name__.encode() + b"\0")
    pickle.dump(pickled, file, 5)
    return file.getvalue()


def _measure(pickled: Any) -> tuple[bytes, int]:
    hasher, size = xxhash.xxh3_128(), 0

    def write(data: Any) -> None:
        nonlocal size
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        hasher.update(view)
        size += len(view)

    pickle.dump(pickled, SimpleNamespace(write=write), 5)
    return hasher.digest(), size


def _rough_size(value: Any) -> int:
    with suppress_and_log():
        if isinstance(size := getattr(type(value), "nbytes", None) and value.nbytes, int):
            return size
        if type(value) in (list, tuple, set, dict):
            return sys.getsizeof(value) * 8
        if isinstance(size := getattr(type(value), "size", None) and value.size, int):
            return size * 8
    return sys.getsizeof(value) if type(value).__module__ == "builtins" else 10_000
