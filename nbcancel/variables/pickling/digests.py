"""A digest of what an object would be pickled as, to tell later whether it has changed."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import xxhash

from nbcancel._util import debug, describe_error, suppress_and_log
from nbcancel.adapters import runtimes
from nbcancel.cancel import transparent

from . import time_limits
from .packing import Packer
from .reducers.sides import Reduced
from .regions import RegionIndex, bytes_at, hash_chunks


class Digester(Packer):
    """Pickles values only to hash them."""

    is_for_sending = False

    def __init__(self, namespace: dict[str, Any], regions: RegionIndex | None = None) -> None:
        """The contents of ``regions`` are left out."""
        super().__init__(namespace, is_outbound=True, keeps_views=True, known_regions=regions)
        self._reduce_handle = lambda handle: (int, (id(handle),))
        self.leaves_views_behind, self.copies_locks = False, True

    @transparent
    def reducer_override(self, value: Any) -> Any:
        runtime = runtimes.runtime_held_by(value)
        if runtime and (state := runtime.state(value)) is not NotImplemented:
            return tuple, ([state],)
        return super().reducer_override(value)

    def digest(self, value: Any) -> bytes:
        self.clear_memo()
        self.file.seek(0)
        self.file.truncate()
        self.spans.clear()
        self.buffers.clear()
        self.private_scopes.clear()
        time_limits.call(self.dump, value)
        hasher = xxhash.xxh3_128(self.file.getvalue())
        for data in (*map(bytes_at, self.spans), *(buffer.raw() for buffer in self.buffers)):
            hasher.update(b"".join(hash_chunks(data)))
        return hasher.digest()

    @transparent
    def reduce(self, value: Any) -> Reduced:
        """Callable, arguments, state, list items, dict items and state setter."""
        reduced = self.reducer_override(value)
        if reduced is NotImplemented:
            reducer = self.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            reduced = (str, (reduced,))
        build, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
        return build, arguments, state, items and list(items), pairs and list(pairs), setter


def digest_of(value: Any, namespace: dict[str, Any]) -> bytes | None:
    """None if the value cannot be pickled."""
    with suppress_and_log():
        return Digester(namespace).digest(value)
    return None


class ShallowDigester(Digester):
    """Stops at twins, which are watched on their own."""

    def __init__(
        self, namespace: dict[str, Any], regions: RegionIndex, twins: Container[int]
    ) -> None:
        super().__init__(namespace, regions)
        self._twins = twins
        self._met: list[int] = []

    @transparent
    def persistent_id(self, value: Any) -> int | None:
        if id(value) in self._twins:
            self._met.append(id(value))
            return id(value)
        return None

    def digest_parts(self, value: Any) -> tuple[bytes, bytes, list[int]]:
        """Digests of how it is built and of how it is filled, and the ids of the twins in it."""
        self._met = []
        try:
            build, arguments, state, items, pairs, _ = time_limits.call(self.reduce, value)
            # Reducing an array has placed its memory already.
            memory = [hash_chunks(bytes_at(span)) for span in self.spans]
            head = self.digest((build, arguments, items, pairs, memory))
            return head, b"" if state is None else self.digest([state]), self._met
        except Exception as error:
            debug("a %s cannot be digested: %s", type(value).__name__, describe_error(error))
            return b"", b"", self._met
        finally:
            self.spans.clear()
