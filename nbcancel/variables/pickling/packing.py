"""Pickles values for another process, and loads them there."""

from __future__ import annotations

import collections
import functools
import gc
import io
import itertools
import linecache
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from nbcancel._util import format_bytes, memory
from nbcancel.adapters import runtimes
from nbcancel.cancel import transparent
from nbcancel.variables.modules import finalizers, import_quietly, paths, reachable_submodules
from nbcancel.variables.modules.main_module import main_namespace, worker_namespace

from .placeholders import BaseHandle
from .reducers import by_type, functions
from .reducers.sides import RECEIVER, BasePacker, Receiver, Reduced
from .regions import Region, RegionIndex, merge_into_regions

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: Smaller regions are not worth a buffer of their own.
_OUT_OF_BAND = 1 << 16
_CHECK_BYTES = 2 << 20
_MARGIN_BYTES = 48 << 20
_FIRST_ITEMS = 1000


class HoldsRuntime(pickle.PicklingError):
    """Loading the value would start a framework's runtime."""


class Block(NamedTuple):
    """One region on its way."""

    #: None if the receiver is to ask for it.
    data: Any
    size: int
    writable: bool
    shared: bool
    #: How many arrays lie in it.
    users: int
    only_tensors: bool


class Pickled(NamedTuple):
    """One or more pickles that share a memo, with all that they refer to."""

    pickles: Any
    buffers: list[Any]
    blocks: list[Block]
    locations: list[tuple[int, int]]
    sources: dict[str, Any]
    submodules: list[str]
    #: Whether an object in it has a ``__del__`` of the user's.
    has_finalizers: bool
    #: The memory of frameworks' values. On the loading side, a function that gives each.
    device_data: Sequence[Any] = ()


def as_sendable(data: memoryview, *, copy: bool = False) -> Any:
    if len(data) < _OUT_OF_BAND:
        return bytearray(data)
    import numpy

    # Not the memoryview itself: CPython can crash when it collects the two in one cycle.
    array: Any = numpy.frombuffer(data, numpy.uint8)
    return pickle.PickleBuffer(array.copy() if copy else array)


class _PickleWriter(io.BytesIO):
    """A file in memory that raises ``MemoryError`` before its size would get the process killed.

    ``copies`` is how many more of its size must still fit beside it.
    """

    def __init__(self, copies: int) -> None:
        self._copies = copies
        self._unchecked = 0

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._unchecked += size
        if self._unchecked > _CHECK_BYTES:
            self._unchecked = 0
            self._check(size)
        return self._keep(data)

    def _keep(self, data: Any) -> int:
        return super().write(data)

    def result(self) -> Any:
        pickles = self.getvalue()
        return pickles if len(pickles) < _OUT_OF_BAND else pickle.PickleBuffer(pickles)

    def expect(self, value: Any) -> None:
        """Pickle copies a long text before it writes it, and that would be too late to refuse."""
        items = value.values() if type(value) is dict else value
        is_container = type(value) in (list, tuple, dict)
        first = itertools.islice(items, _FIRST_ITEMS) if is_container else [value]
        longest = max((len(item) for item in first if type(item) is str), default=0)
        if longest > _CHECK_BYTES:
            self._check(2 * longest)

    def _check(self, size: int) -> None:
        total = self.tell() + size
        if memory.would_be_fatal(size + self._copies * total + _MARGIN_BYTES):
            self.truncate(0)
            limit = format_bytes(total)
            raise MemoryError(f"there is not enough memory to copy more than {limit}")


class PartsWriter(_PickleWriter):
    """Keeps what it is given as a list of pieces, so that large bytes are not copied."""

    def __init__(self, copies: int) -> None:
        super().__init__(copies)
        self._parts: list[Any] = []
        self._size = 0

    def _keep(self, data: Any) -> int:
        self._parts.append(data)
        self._size += (size := memoryview(data).nbytes)
        return size

    def tell(self) -> int:
        return self._size

    def result(self) -> Any:
        return self._parts


class Packer(BasePacker):
    """Pickles values one after another, with one memo. ``seal`` gives the result."""

    writer: type[_PickleWriter] = _PickleWriter
    outgoing = staticmethod(as_sendable)

    def __init__(
        self,
        namespace: dict[str, Any],
        *,
        is_outbound: bool,
        keeps_views: bool,
        twins: Sequence[Any] = (),
        known_regions: RegionIndex | None = None,
        reduce_handle: Callable[[Any], Reduced] | None = None,
        copies: int = 0,
        reducer_of: Callable[[type], Callable[[Any], Any] | None] | None = None,
    ) -> None:
        """Only what is outbound, from a notebook to a worker, may hold a runtime.

        ``twins`` are referred to, not copied. They follow the ``Receiver``, which is number 0.
        ``copies`` is how many more times the pickle's size must fit in memory.
        ``reducer_of(cls)`` is asked before our own reducers are.
        """
        self.file = self.writer(copies)
        super().__init__(self.file, namespace, is_outbound, keeps_views)
        self._known_regions = known_regions
        self.regions: list[Region] = []
        self._locations: list[tuple[int, int]] = []
        self._reduce_handle, self._reducer_of = reduce_handle, reducer_of
        self.device_data: list[Any] = []
        shared = [RECEIVER, *twins]
        if len(set(map(id, shared))) < len(shared):
            # Two objects of the sender can be one here, but each number needs its own entry.
            first = {id(twin): number for number, twin in reversed(list(enumerate(shared)))}
            shared = [twin if first[id(twin)] == n else object() for n, twin in enumerate(shared)]
        self.memo = dict(enumerate(enumerate(shared)))

    @transparent
    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        if self._reduce_handle is not None and issubclass(cls, BaseHandle):
            return self._reduce_handle(value)
        if id(value) in paths.references and (reference := paths.reference_to(value)):
            self.met.add(reference.module)
            return reference.__reduce__()
        if not self.is_outbound and (runtime := runtimes.runtime_held_by(value)):
            raise HoldsRuntime(f"it is tied to {runtime.name}")
        foreign = self._reducer_of and self._reducer_of(cls)
        if foreign and (reduced := foreign(value)) is not NotImplemented:
            self.outside.append(value)
            return reduced
        reducer = by_type.reducer_for(cls)
        return NotImplemented if reducer is None else reducer(self, value)

    @transparent
    def dump_checked(self, value: Any, copies_locks: bool = False) -> None:
        """Dump a variable's value, which may be huge, or a library's own dict.

        ``copies_locks`` makes new locks: in a module, a lock must not keep back what it guards.
        """
        self.file.expect(value)
        self.copies_locks = copies_locks
        self.dump((type(value) is dict and paths.reference_to(value)) or value)
        self.copies_locks = False

    def merge_spans(self) -> None:
        """Make ``regions``, once everything has been dumped."""
        if self.spans:
            self.regions, self._locations = merge_into_regions(self.spans)
            self.spans = []

    def seal(self, *, copy: bool = False) -> Pickled:
        """Finish the pickle. With ``copy``, later changes to the values do not show in it."""
        self.merge_spans()
        blocks, locations = [], []
        if self.regions:
            users = collections.Counter(index for index, _ in self._locations)
            first = self._known_regions.count if self._known_regions else 0
            locations = [(first + index, at) for index, at in self._locations]
            for index, region in enumerate(self.regions):
                data = self.outgoing(region.view(), copy=copy)
                use = (users[index], len(region.storages) == len(region.roots))
                blocks.append(Block(data, region.size, region.writable, region.shared, *use))
        buffers = [self.outgoing(buffer.raw(), copy=copy) for buffer in self.buffers]
        return Pickled(
            self.file.result(),
            buffers,
            blocks,
            locations,
            functions.sources_of(self.filenames),
            reachable_submodules(self.modules, self.usage.attributes) if self.modules else [],
            bool(self.finalizable),
            self.device_data or (),
        )


class Unpacker(pickle.Unpickler):
    """Loads a ``Pickled``. Each ``load()`` gives its next value."""

    def __init__(self, pickled: Pickled, receiver: Receiver, twins: Sequence[Any] = ()) -> None:
        if pickled.sources:
            linecache.cache.update(pickled.sources)
        import_quietly(pickled.submodules)
        if pickled.blocks:
            receiver.regions += map(region_of, pickled.blocks)
        receiver.locations, receiver.device_data = pickled.locations, pickled.device_data
        # Assigning to `memo` has no effect, so a pickle fills it: each twin is fetched as a
        # persistent object, memoized, and popped.
        primer = b"\x80\x05" + b"NQ\x940" * (len(twins) + 1) + b"N."
        if type(pickled.pickles) is bytes and len(pickled.pickles) < _OUT_OF_BAND:
            file: Any = io.BytesIO(primer + pickled.pickles)
        else:
            file = io.BufferedReader(_PickleReader(primer, pickled.pickles), _OUT_OF_BAND)
        super().__init__(file, buffers=pickled.buffers)
        self._has_finalizers = pickled.has_finalizers
        self._next_twin = functools.partial(next, iter([receiver, *twins]))
        self.load()
        del self._next_twin

    def persistent_load(self, key: Any) -> Any:
        return self._next_twin()

    def disarm_finalizers(self) -> None:
        """For values that are only copies of the notebook's."""
        if self._has_finalizers:
            finalizers.disarm(self.memo.copy().values())


def load_in_kernel(pickled: Pickled, twins: Sequence[Any] = ()) -> Any:
    return Unpacker(pickled, Receiver(main_namespace(), is_worker=False), twins).load()


def load_in_worker(data: bytes) -> Any:
    """``data`` is a ``Pickled`` that was pickled in turn."""
    return Unpacker(pickle.loads(data), Receiver(worker_namespace(), is_worker=True)).load()


def region_of(block: Block) -> Region:
    region = Region.of_buffer(block.data, writable=block.writable, shared=block.shared)
    region.bases["sole"] = block.users == 1
    region.bases["only_tensors"] = block.only_tensors
    return region


def collector_paused(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Pause the garbage collector, which millions of new objects would keep setting off."""

    @functools.wraps(function)
    def paused(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        was_on = gc.isenabled()
        gc.disable()
        try:
            return function(*args, **kwargs)
        finally:
            if was_on:
                gc.enable()

    return paused


def why_not(error: BaseException) -> str:
    """The cause of a failure to pickle, in one line."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


class _PickleReader(io.RawIOBase):
    """A file that reads one buffer after another, without a second copy."""

    def __init__(self, *parts: Any) -> None:
        self._parts = [memoryview(part).cast("B") for part in parts]

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while self._parts and not self._parts[0]:
            del self._parts[0]
        if not self._parts:
            return 0
        taken = self._parts[0][: len(target)]
        target[: len(taken)] = taken
        self._parts[0] = self._parts[0][len(taken) :]
        return len(taken)
