"""The variables on their way to a fresh interpreter.

Invariant: a value that fails or hangs costs only itself. Each is packed alone first. Those that
share objects or memory are then packed together, so that aliases and views survive, and every such
group is loaded apart from the others.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import IO, Any

from ...adapters import runtimes
from ...core import memory
from ...core.blocks import timeout
from ...core.errors import summarize
from ...core.frames import call_interruptibly
from ...core.helpers import spawn
from ...core.manager import CancellationManager, Level
from ...core.scope import Scope
from ...variables.handles import Handle, Unusable
from ...variables.packing import HoldsRuntime, Packer, Unpacker, why_not
from ...variables.receiver import RECEIVER, Receiver
from ...variables.residents import HostCopy, describe
from . import descriptors, procfs

# A value is given up when its packing has used no CPU, or has produced nothing, for this long.
_BLOCKED_SECONDS = 2.0
_BARREN_SECONDS = 20.0
_LOOK_SECONDS = 0.1
_STIR_SECONDS = 0.001
# Loading imports libraries, which can take this long on a busy machine.
_LOAD_SECONDS = 90.0
_SPARE_BYTES = 64 * 2**20
_NEVER_SHARED = (str, bytes, int, float, complex, tuple, frozenset, type, ModuleType, CodeType)


class KeptOnHost(Unusable):
    """What is left of a framework's value after a deep reset: its data."""

    __slots__ = ("_data", "_description", "_name")

    def __init__(self, name: str, description: str, data: Any) -> None:
        self._name, self._description, self._data = name, description, data

    def fetch(self) -> Any:
        """The value as host data: an array, a CPU tensor, a model's weights."""
        return self._data

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        return kind(
            f"{self._name} would start its framework again, so the deep reset kept only its data: "
            f"get that with {self._name}.fetch()"
        )

    def __repr__(self) -> str:
        return f"<Handle {self._name} kept on the host: {self._description}>"

    def __reduce__(self) -> Any:
        return KeptOnHost, (self._name, self._description, self._data)


@dataclass
class Group:
    names: list[str]
    parcel: Any
    #: The smaller ones once more, each alone, in case the group fails to load.
    spares: dict[str, Any]


@dataclass
class Luggage:
    groups: list[Group] = field(default_factory=list)
    #: Name to cause.
    lost: dict[str, str] = field(default_factory=dict)
    on_host: list[str] = field(default_factory=list)


def pack(namespace: dict[str, Any], names: list[str], *, runtimes_go: str) -> Luggage:
    """``runtimes_go`` says how a framework's values travel: "whole", "as data" or "not".

    Raises ``MemoryError`` with a name: a shortage can be mended, so it must not cost a value.
    """
    luggage, values, packers = Luggage(), {}, {}

    def pack_together(*chosen: Any) -> Packer:
        packer = Packer(namespace, is_outbound=runtimes_go == "whole", keeps_views=True)
        for value in chosen:
            _unless_it_hangs(packer.file.tell, packer.dump, value)
        return packer

    for name in names:
        try:
            values[name] = value = namespace[name]
            if type(value) is Handle:
                raise pickle.PicklingError("it lives in a worker, which ends too")
            try:
                packers[name] = pack_together(value)
            except HoldsRuntime:
                if runtimes_go != "as data":
                    raise pickle.PicklingError("its GPU memory could not be read") from None
                values[name] = _unless_it_hangs(int, _host_copy, name, value)
                packers[name] = pack_together(values[name])
                luggage.on_host.append(name)
        except MemoryError:
            raise MemoryError(name) from None
        except Exception as error:
            luggage.lost[name] = why_not(error)
    for group in _groups(packers):
        try:
            alone = len(group) == 1
            packer = packers[group[0]] if alone else pack_together(*map(values.get, group))
            spares = {} if alone else {name: packers[name].seal() for name in group}
            spares = {name: spare for name, spare in spares.items() if _size(spare) < _SPARE_BYTES}
            luggage.groups.append(Group(group, packer.seal(), spares))
        except MemoryError:
            raise MemoryError(group[0]) from None
        except Exception as error:
            luggage.lost.update(dict.fromkeys(group, why_not(error)))
        for name in group:
            del packers[name]
    if luggage.groups:
        _check_room_to_load(max(luggage.groups, key=_overhead))
    return luggage


def _overhead(group: Group) -> int:
    """What loading needs for a moment, beyond all that packing has needed."""
    return memoryview(group.parcel.pickles).nbytes + sum(map(_size, group.spares.values()))


def _check_room_to_load(group: Group) -> None:
    """The fresh interpreter is under the same limits, and there it would be too late."""
    size = _overhead(group) + 1
    with contextlib.suppress(OSError), mmap.mmap(-1, size, mmap.MAP_PRIVATE):
        if not memory.would_be_fatal(size):
            return
    raise MemoryError(group.names[0])


def open_private_file(luggage: Luggage) -> IO[bytes]:
    """A file with no name: in memory if there is room for it, and otherwise on disk."""
    size = sum(_size(p) for group in luggage.groups for p in (group.parcel, *group.spares.values()))
    if size < memory.spare():
        return descriptors.file_in_memory()
    return descriptors.file_on_disk()


def write(luggage: Luggage, file: IO[bytes]) -> None:
    for group in luggage.groups:
        pickle.dump(group, file, 5)
    pickle.dump(None, file)
    file.flush()


def read(file: IO[bytes]) -> Iterator[Group]:
    while group := pickle.load(file):
        yield group


def unpack(group: Group, namespace: dict[str, Any]) -> dict[str, str]:
    """Bind the group's names. Returns what went wrong with which."""
    troubles = {}
    unloaded, error = _load(group.names, group.parcel, namespace)
    for name in unloaded:
        spare = group.spares.get(name) if name != unloaded[0] else None
        failed, own_error = _load([name], spare, namespace) if spare else ([name], error)
        troubles[name] = f"lost: {own_error}" if failed else "now a copy that shares nothing"
    return troubles


def _load(names: list[str], parcel: Any, namespace: dict[str, Any]) -> tuple[list[str], str]:
    """After a failure the later names stay unbound, as their objects may be half made."""
    remaining = list(names)
    try:
        with timeout(_LOAD_SECONDS):
            unpacker = Unpacker(parcel, Receiver(namespace, is_worker=False))
            while remaining:
                namespace[remaining[0]] = call_interruptibly(unpacker.load)
                del remaining[0]
    except BaseException as error:
        return remaining, summarize(error)
    return [], ""


def _size(parcel: Any) -> int:
    parts = (parcel.pickles, *parcel.buffers, *(block.data for block in parcel.blocks))
    return sum(memoryview(part).nbytes for part in parts)


def _host_copy(name: str, value: Any) -> KeptOnHost:
    runtime = runtimes.runtime_held_by(value)
    if runtime and runtimes.to_host(value) is NotImplemented:
        raise pickle.PicklingError(f"it needs {runtime.name}, and has no data to keep")
    return KeptOnHost(name, describe(value), HostCopy(value, name))


def _unless_it_hangs(progress: Callable[[], int], work: Callable[..., Any], *args: Any) -> Any:
    manager = CancellationManager()
    outcome: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            outcome.append((Scope(manager).run(work, *args), None))
        except BaseException as error:
            outcome.append((None, error))

    try:
        thread = spawn("pack", run)
    except RuntimeError:  # no room for its stack
        raise MemoryError from None
    native_id, fruitful_at = thread.native_id or 0, time.monotonic()
    cpu, made, idle_for = 0.0, 0, 0.0
    thread.join(_LOOK_SECONDS)
    while not outcome:
        now, cpu_before, made_before = time.monotonic(), cpu, made
        cpu, made = procfs.exact_cpu_seconds(native_id), progress()
        # Looks are counted, not time: a thread that waits for a core or the GIL is not blocked.
        is_busy = cpu > cpu_before + _STIR_SECONDS or procfs.is_running(os.getpid(), native_id)
        idle_for = 0.0 if is_busy else idle_for + _LOOK_SECONDS
        fruitful_at = now if made > made_before else fruitful_at
        if idle_for > _BLOCKED_SECONDS or now - fruitful_at > _BARREN_SECONDS:
            manager._escalate(Level.FORCE)
            raise TimeoutError("reading it did not end")
        thread.join(_LOOK_SECONDS)
    result, error = outcome[0]
    if error is not None:
        raise error if isinstance(error, Exception) else pickle.PicklingError(repr(error))
    return result


def _groups(packers: dict[str, Packer]) -> list[list[str]]:
    """The names, in sets that share no object that could be changed, and no memory."""
    leader = {name: name for name in packers}

    def find(name: str) -> str:
        while leader[name] != name:
            name = leader[name]
        return name

    first_user: dict[int, str] = {}
    spans = []
    for name, packer in packers.items():
        for identity, (_, value) in packer.memo.copy().items():
            if _may_be_shared(value) and (other := first_user.setdefault(identity, name)) != name:
                leader[find(name)] = find(other)
        spans += [(span.start, span.end, name) for span in packer.spans]
    reach, holder = 0, ""
    for start, end, name in sorted(spans):
        if start < reach:
            leader[find(name)] = find(holder)
        if end > reach:
            reach, holder = end, name
    groups: dict[str, list[str]] = {}
    for name in packers:
        groups.setdefault(find(name), []).append(name)
    return list(groups.values())


def _may_be_shared(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (*_NEVER_SHARED, BuiltinFunctionType)) or value is RECEIVER:
        return False
    if kind.__name__ == "function":  # a library's is found by its name, a method by its class
        return value.__module__ == "__main__" and "." not in value.__qualname__
    with contextlib.suppress(AttributeError):
        return not kind.__module__.startswith("numpy.dtypes")
    return True
