"""Pickles values for another process, and loads them there.

Both sides number the objects of a pickle alike, in their memos. Objects that the two already
share (*twins*) are put into the memos beforehand, so a later pickle refers to them and does not
copy them. Number 0 is always the ``Receiver``.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import linecache
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import cloudpickle

from nbcancel.adapters import runtimes
from nbcancel.cancel import transparent

from . import finalizers, functions, modules, references
from .handles import Handle
from .receiver import RECEIVER, Receiver, Reduced
from .reducers import reducer_for
from .streams import Sink, Source
from .usage import Usage

if TYPE_CHECKING:
    from .memory import Region, RegionIndex, Span

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: Smaller regions are not worth a buffer of their own.
_OUT_OF_BAND = 1 << 16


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
    places: list[tuple[int, int]]
    sources: dict[str, Any]
    submodules: list[str]
    #: Whether an object in it has a ``__del__`` of the user's.
    has_finalizers: bool


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    #: False if the pickle is only looked at.
    is_for_sending = True

    def __init__(
        self,
        namespace: dict[str, Any],
        *,
        is_outbound: bool,
        keeps_views: bool,
        twins: Sequence[Any] = (),
        known_regions: RegionIndex | None = None,
        known_region_count: int = 0,
        reduce_handle: Callable[[Handle], Reduced] | None = None,
        copies: int = 0,
    ) -> None:
        """Only what is outbound, from a notebook to a worker, may hold a runtime.

        ``copies`` is how many more times the pickle's size must fit in memory.
        """
        self.file = Sink(copies)
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(self.file, 5, self.buffers.append)
        self.namespace = namespace
        self.is_outbound = is_outbound
        self.keeps_views = keeps_views
        self.leaves_views_behind = is_outbound and keeps_views
        self.usage = Usage()
        self.filenames: set[str] = set()
        self.modules: list[Any] = []
        #: The names of the modules that the other side will need.
        self.met: set[Any] = set()
        self.generators: list[Any] = []
        self.finalizable: list[Any] = []
        self.copies_locks = False
        self.private_scopes: dict[int, dict[str, Any]] = {}
        self.spans: list[Span] = []
        self.regions: list[Region] = []
        self._places: list[tuple[int, int]] = []
        self._known_regions = known_regions
        self._known_region_count = known_region_count
        self._reduce_handle = reduce_handle
        shared = [RECEIVER, *twins]
        if len(set(map(id, shared))) < len(shared):
            # Two objects of the sender can be one here, but each number needs its own entry.
            first = {id(twin): number for number, twin in reversed(list(enumerate(shared)))}
            shared = [twin if first[id(twin)] == n else object() for n, twin in enumerate(shared)]
        self.memo = dict(enumerate(enumerate(shared)))

    @transparent
    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is Handle and self._reduce_handle is not None:
            return self._reduce_handle(value)
        if id(value) in references.known and (reference := references.to(value)):
            self.met.add(reference.module)
            return reference.__reduce__()
        if not self.is_outbound and (runtime := runtimes.runtime_held_by(value)):
            raise HoldsRuntime(f"it holds {runtime.name}'s runtime")
        reducer = reducer_for(cls)
        return NotImplemented if reducer is None else reducer(self, value)

    @transparent
    def dump_checked(self, value: Any) -> None:
        """For a variable's value, which may be huge, or a library's own dict."""
        self.file.expect(value)
        self.dump((type(value) is dict and references.to(value)) or value)

    @contextlib.contextmanager
    def copying_locks(self) -> Iterator[None]:
        """In a module's state, a lock must not keep back the registry that it guards."""
        self.copies_locks = True
        try:
            yield
        finally:
            self.copies_locks = False

    def reduce_as_cloudpickle(self, value: Any) -> Any:
        return super().reducer_override(value)

    def uses(self, usage: Usage) -> None:
        """A function of the notebook has been packed."""
        self.usage.add(usage)

    def place(self, span: Span) -> Any:
        """Take in an array's memory. ``Receiver.locate`` understands the result."""
        if self._known_regions is not None and (known := self._known_regions.find(span)):
            return known
        self.spans.append(span)
        return len(self.spans) - 1

    def merge_spans(self) -> None:
        """Make ``regions``, once everything has been dumped."""
        if self.spans:
            from .memory import merge

            self.regions, self._places = merge(self.spans)
            self.spans = []

    def seal(self, *, copy: bool = False) -> Pickled:
        """With ``copy``, later changes to the values do not show in the parcel."""
        self.merge_spans()
        blocks, places = [], []
        if self.regions:
            users = collections.Counter(index for index, _ in self._places)
            places = [(index + self._known_region_count, at) for index, at in self._places]
            for index, region in enumerate(self.regions):
                data = as_sendable(region.view(), copy=copy)
                use = (users[index], len(region.storages) == len(region.roots))
                blocks.append(Block(data, region.size, region.writable, region.shared, *use))
        buffers = [as_sendable(buffer.raw(), copy=copy) for buffer in self.buffers]
        pickles = self.file.getvalue()
        return Pickled(
            pickles if len(pickles) < _OUT_OF_BAND else pickle.PickleBuffer(pickles),
            buffers,
            blocks,
            places,
            functions.sources_of(self.filenames),
            modules.submodules(self.modules, self.usage.attributes) if self.modules else [],
            bool(self.finalizable),
        )


def as_sendable(data: memoryview, *, copy: bool = False) -> Any:
    if len(data) < _OUT_OF_BAND:
        return bytearray(data)
    import numpy

    # Not the memoryview itself: CPython can crash when it collects the two in one cycle.
    array: Any = numpy.frombuffer(data, numpy.uint8)
    return pickle.PickleBuffer(array.copy() if copy else array)


class Unpacker(pickle.Unpickler):
    """Each ``load()`` gives the parcel's next value."""

    def __init__(
        self,
        parcel: Pickled,
        receiver: Receiver,
        twins: Sequence[Any] = (),
        regions: Sequence[Region] | None = None,
    ) -> None:
        """``regions`` stand in for the parcel's blocks."""
        if parcel.sources:
            linecache.cache.update(parcel.sources)
        modules.import_quietly(parcel.submodules)
        if parcel.blocks:
            receiver.regions += map(region_of, parcel.blocks) if regions is None else regions
            receiver.places = parcel.places
        # Assigning to `memo` has no effect, so a pickle fills it: each twin is fetched as a
        # persistent object, memoized, and popped.
        primer = b"\x80\x05" + b"NQ\x940" * (len(twins) + 1) + b"N."
        if type(parcel.pickles) is bytes and len(parcel.pickles) < _OUT_OF_BAND:
            file: Any = io.BytesIO(primer + parcel.pickles)
        else:
            file = io.BufferedReader(Source(primer, parcel.pickles), _OUT_OF_BAND)
        super().__init__(file, buffers=parcel.buffers)
        self._has_finalizers = parcel.has_finalizers
        self._next_twin = functools.partial(next, iter([receiver, *twins]))
        self.load()
        del self._next_twin

    def persistent_load(self, key: Any) -> Any:
        return self._next_twin()

    def disarm_finalizers(self) -> None:
        """For values that are only copies of the notebook's."""
        if self._has_finalizers:
            finalizers.disarm(self.memo.copy().values())


def region_of(block: Block) -> Region:
    from .memory import Region

    region = Region.of_buffer(block.data, writable=block.writable, shared=block.shared)
    region.bases["sole"] = block.users == 1
    region.bases["only_tensors"] = block.only_tensors
    return region


def collector_paused(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Making millions of small objects would otherwise set it off again and again."""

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


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def why_not(error: BaseException) -> str:
    """The cause of a failure to pickle, in one line."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
