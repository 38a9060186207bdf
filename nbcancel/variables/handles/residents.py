"""The values that a worker keeps on a notebook's behalf."""

from __future__ import annotations

import collections
import gc
import pickle
import sys
import types
import uuid
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from nbcancel._util import debug, suppress_and_log
from nbcancel.adapters import runtimes
from nbcancel.cancel import transparent
from nbcancel.variables.modules import origins, used_names
from nbcancel.variables.modules.main_module import main_namespace, worker_namespace
from nbcancel.variables.objects import ATOMS
from nbcancel.variables.pickling import packing, time_limits
from nbcancel.variables.pickling.packing import HoldsRuntime, Packer, why_not
from nbcancel.variables.pickling.reducers import classes, tensors
from nbcancel.variables.pickling.reducers.sides import Receiver
from nbcancel.variables.pickling.whole import WholePacker

_values: dict[int, Any] = {}

_PLAIN = (list, tuple, dict)
_MOST_OBJECTS_TO_SEARCH = 200_000
_UNPICKLABLE = "it cannot be copied whole ("


class Resident(NamedTuple):
    """What a worker tells about a value that it keeps."""

    key: int
    name: str
    description: str
    reason: str
    #: The notebook's globals that using the value may need, as a jitted function does.
    usage: used_names.Usage


def keep(value: Any, name: str, error: BaseException) -> Resident:
    """Make the value a resident, because packing it gave ``error``."""
    # The rest of the name quotes a dict's keys.
    debug("%s stays in the worker: %s", name.partition("[")[0], type(error).__name__)
    key = uuid.uuid4().int  # it stays the same in any worker that the value moves to
    _values[key] = value
    return Resident(key, name, describe(value), reason_for(error), globals_needed_by(value))


def lookup(receiver: Receiver, key: int) -> Any:
    return _values[key] if receiver.handles is None else receiver.handles[key]


def by_key(keys: Iterable[int]) -> dict[int, Any]:
    return {key: _values[key] for key in keys if key in _values}


def put(values: dict[int, Any]) -> None:
    _values.update(values)


def release(key: int) -> None:
    _values.pop(key, None)


def redescribe(used: dict[int, Any]) -> dict[int, tuple[str, used_names.Usage]]:
    """For the residents whose ids are in ``used``, by key."""
    if not used:
        return {}
    values = {key: value for key, value in _values.items() if id(value) in used}
    return {key: (describe(value), globals_needed_by(value)) for key, value in values.items()}


def describe(value: Any) -> str:
    kind = type(value).__name__
    with suppress_and_log():
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            dtype = getattr(value.dtype, "name", value.dtype)
            text = f"{kind} {dtype}{list(value.shape)}"
            return f"{text} = {runtimes.to_host(value).item()}" if not value.shape else text
    with suppress_and_log():
        text = " ".join(repr(value).split())
        if text.startswith("<") and text.endswith(">"):
            text = text[1:-1]
        return text if len(text) <= 120 else f"{text[:117]}..."
    return kind


def reachable_from(value: Any) -> Iterable[Any]:
    """What the value refers to, short of modules and of libraries' classes and globals."""
    namespace = worker_namespace()
    seen = {id(namespace), id(_values), id(value)}
    pending, visited = collections.deque([value]), []
    while pending and len(seen) < _MOST_OBJECTS_TO_SEARCH:
        yield (current := pending.popleft())
        visited.append(current)  # so that its id is not used again
        if type(current) is types.FunctionType:
            inner: list[Any] = [current.__closure__, current.__defaults__, vars(current)]
        elif issubclass(type(current), type):
            inner = gc.get_referents(current) if classes.goes_by_value(current) else []
        elif tensors.is_plain(current):
            inner = list(tensors.extras(current))
        else:
            inner = gc.get_referents(current)
        for other in inner:
            kind = type(other)
            if kind not in ATOMS and id(other) not in seen:
                seen.add(id(other))
                is_globals = kind is dict and ("__spec__" in other or other is sys.modules)
                if not (is_globals or issubclass(kind, types.ModuleType)):
                    pending.append(other)


def sizes_in(value: Any) -> dict[int, int]:
    """By id, roughly the bytes of each part of the value."""
    numpy, sizes = sys.modules.get("numpy"), {}
    for part in reachable_from(value):
        is_array = tensors.is_plain(part) or (numpy and isinstance(part, numpy.ndarray))
        with suppress_and_log():
            if is_array or (runtimes.runtime_held_by(part) and hasattr(type(part), "nbytes")):
                sizes[id(part)] = int(part.nbytes)
            else:
                texts = (inner for inner in gc.get_referents(part) if type(inner) in (str, bytes))
                sizes[id(part)] = sys.getsizeof(part, 0) + sum(map(len, texts))
    return sizes


def contains_runtime(value: Any) -> bool:
    return any(map(runtimes.runtime_held_by, reachable_from(value)))


def globals_needed_by(value: Any) -> used_names.Usage:
    return globals_used_by(reachable_from(value), worker_namespace())


def globals_used_by(objects: Iterable[Any], namespace: dict[str, Any]) -> used_names.Usage:
    needed = used_names.Usage()
    for found in objects:
        if type(found) is types.FunctionType and found.__globals__ is namespace:
            needed.add(used_names.of_function(found.__code__))
        elif origins.was_written_by_user(found):  # mentioning its module brings that along
            needed.attributes.add(str(found.__module__))
    return needed


class ResidentFinder:
    """Finds what cannot travel. In a plain list, tuple or dict, that is only the leaves."""

    def __init__(
        self, staying: Sequence[Any] = (), twins: Container[int] = (), locks: Sequence[Any] = ()
    ) -> None:
        """``staying`` and ``locks`` are in the notebook already, as handles or otherwise."""
        self._locks = locks
        #: By id: the value, its name, and the error that packing it gave.
        self.found: dict[int, tuple[Any, str, BaseException]] = {}
        #: The ids of the plain containers that lead to them.
        self.containers: set[int] = set()
        self._staying = {id(value): value for value in staying}
        self._twins = twins
        self._trials: dict[bool, _TrialPacker] = {}

    def search(self, value: Any, name: str) -> None:
        key = id(value)
        is_known = key in self.found or key in self.containers or key in self._staying
        if is_known or type(value) in ATOMS:
            return
        if (error := self.obstacle(value, tolerant=id(value) in self._twins)) is None:
            return
        is_about_its_size = isinstance(error, time_limits.Stopped | MemoryError)
        is_too_deep = isinstance(error.__cause__, RecursionError)
        if type(value) in _PLAIN and not is_about_its_size and not is_too_deep:
            is_dict = type(value) is dict
            if not is_dict or self.obstacle(list(value), tolerant=True) is None:
                self.containers.add(id(value))
                for key, item in value.items() if is_dict else enumerate(value):
                    self.search(item, f"{name}[{key!r:.40}]")
                return
        self.found[id(value)] = (value, name, error)

    def obstacle(
        self, value: Any, *, tolerant: bool, copies_locks: bool = False
    ) -> BaseException | None:
        """A new object made of residents is one too; one that came with handles in it is not."""
        if (trial := self._trials.get(tolerant)) is None:
            trial = self._trials[tolerant] = _TrialPacker(self._staying, tolerant, self._locks)
        try:
            time_limits.call(trial.dump_checked, value, copies_locks)
        except Exception as error:
            del self._trials[tolerant]  # its memo now vouches for objects that failed
            return error.with_traceback(None)
        trial.file.seek(0)
        return None


class _TrialPacker(Packer):
    """Packs a value only to see whether that works."""

    def __init__(self, staying: dict[int, Any], tolerant: bool, locks: Sequence[Any]) -> None:
        twins = [*(staying.values() if tolerant else ()), *locks]
        super().__init__(
            worker_namespace(), is_outbound=False, keeps_views=True, twins=twins, copies=2
        )
        self._staying = staying

    @transparent
    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._staying and not runtimes.runtime_held_by(value):
            raise HoldsRuntime("it is made of values that stay there")
        return super().reducer_override(value)


def reason_for(error: BaseException) -> str:
    if isinstance(error, HoldsRuntime):
        return str(error)
    if isinstance(error, time_limits.Stopped):
        return "copying it was stopped"
    return f"{_UNPICKLABLE}{why_not(error)})"


def obstacle_in(reason: str) -> str | None:
    """What keeps a resident from being pickled, if that is the ``reason`` why it is one."""
    return reason[len(_UNPICKLABLE) : -1] if reason.startswith(_UNPICKLABLE) else None


def fetch(key: int, name: str) -> Any:
    return HostCopy(_values[key], name)


class HostCopy:
    """Loads as the value with host data in place of everything that needs a runtime."""

    def __init__(self, value: Any, name: str) -> None:
        packer = WholePacker(main_namespace(), keeps_views=False, known={}, as_host=True)
        try:
            packer.dump_data(value)
        except Exception as error:
            raise TypeError(
                f"{name} has no data that could be fetched, as {reason_for(error)}: "
                "take what you need from it in a %%step cell"
            ) from None
        self._pickled = packer.seal()

    def __reduce__(self) -> Any:
        return packing.load_in_kernel, (self._pickled,)


def export(key: int, name: str, device: str) -> Any:
    """A copy for another worker. The notebook passes it on without loading it."""
    packer = Packer(worker_namespace(), is_outbound=True, keeps_views=True)
    try:
        packer.dump(_values[key])
    except Exception as error:
        raise pickle.PicklingError(
            f"{name} lives in another worker, on {device}, and cannot be copied from there "
            f"({why_not(error)})"
        ) from None
    return pickle.dumps(packer.seal(), 5)


def adopt(receiver: Receiver, exported: bytes) -> Any:
    if not receiver.is_worker:
        return None  # the notebook has the handle, and must not start a runtime
    return packing.load_in_worker(exported)
