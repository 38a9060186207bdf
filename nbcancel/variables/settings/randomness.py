"""Random numbers for work that runs beside the notebook: background steps, and parts of a map.

Each gets streams that follow from the notebook's and differ from all others, whichever finishes
first. The global generators are seeded anew. A generator among the inputs goes as it is the first
time, as it may have been made for this very work, and is seeded anew every later time.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbcancel.adapters.imports import is_imported

from .libraries import LIBRARIES
from .libraries.seeds import STATE, derive
from .store import Group, Place, notebook_settings

#: A map is seeded anew this often at most, which costs too much to do for millions of items.
_MOST_BLOCKS = 1024

_GLOBAL = {(each.module, name): each for name, each in LIBRARIES.items() if each.spawn}


@functools.lru_cache(maxsize=2048)
def is_generator(cls: type) -> bool:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    kinds = (numpy.BitGenerator, numpy.Generator, numpy.RandomState) if numpy else ()
    return issubclass(cls, (random.Random, *kinds, *([getattr(torch, "Generator", ())])))


def _reseed(generator: Any, seed: int) -> None:
    generator = getattr(generator, "bit_generator", generator)
    if hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    elif hasattr(generator, "random_raw"):
        generator.__init__(seed)  # also renews what it spawns from
    else:
        with contextlib.suppress(TypeError):  # a RandomState on another kind of bit generator
            generator.seed(seed if isinstance(generator, random.Random) else seed % (1 << 32))


@dataclass
class _Uses:
    """How often a generator has been given out."""

    generator: Any
    origin: int
    #: The states that do not show a change by the notebook.
    states: set[int]
    count: int = 0


_uses: dict[int, _Uses] = {}
_lock = threading.Lock()


def _count_use(generator: Any) -> tuple[int, int]:
    """What its streams follow from, and how often it has been given out before."""
    state = derive(pickle.dumps(generator))
    with _lock:
        uses = _uses.setdefault(id(generator), _Uses(generator, state, {state}))
        if state not in uses.states:
            uses.origin, uses.states = state, {state}
        uses.count += 1
        if len(_uses).bit_count() == 1:  # generators cannot be referred to weakly
            for key in [key for key in _uses if sys.getrefcount(_uses[key].generator) <= 2]:
                del _uses[key]
        return uses.origin, uses.count - 1


class Seeds(NamedTuple):
    """The seeds of one job. ``generators`` must be pickled with its inputs."""

    of_libraries: dict[Group, int | None]
    generators: list[tuple[Any, int]]

    def apply(self, block: int = 0, *, starts_job: bool = True) -> None:
        """In the worker. A library that the notebook has no state for gets a random seed."""
        for group, library in _GLOBAL.items():
            place = Place(*group, STATE)
            if group in self.of_libraries:
                seed = self.of_libraries[group]
                notebook_settings.put(place, seed and derive(seed, block), is_frozen=True)
            elif starts_job and is_imported(library.module):
                is_optional = library.module in ("tensorflow", "keras")  # they can be unseeded
                seed = None if is_optional else random.SystemRandom().getrandbits(63)
                notebook_settings.put(place, seed)
        for generator, seed in self.generators:
            _reseed(generator, derive(seed, block))


class RandomStreams:
    """Hands out the seeds for one background step or one map, in the notebook."""

    def __init__(self) -> None:
        self._of_libraries: dict[Group, int | None] = {}
        for group, library in _GLOBAL.items():
            if library.spawn and is_imported(library.module):
                self._of_libraries[group] = library.spawn(sys.modules[library.module])
            elif waiting := notebook_settings.waiting.table.get(group, {}).get(STATE):
                self._of_libraries[group] = derive(*_count_use(waiting))
        self._given: dict[int, tuple[Any, int]] = {}

    def seeds_for(self, generators: Sequence[Any]) -> Seeds:
        """For a job whose inputs hold these."""
        seeded = []
        for generator in generators:
            is_first = False
            if id(generator) not in self._given:
                origin, count = _count_use(generator)
                self._given[id(generator)], is_first = (generator, derive(origin, count)), not count
            if not is_first:
                seeded.append(self._given[id(generator)])
        return Seeds(self._of_libraries, seeded)

    def note_return(self) -> None:
        """The step has moved its generators on. That must not change what later steps get."""
        for key, (generator, _) in self._given.items():
            if uses := _uses.get(key):
                uses.states.add(derive(pickle.dumps(generator)))


class Independence:
    """In a worker: calls that bring no seeds must not repeat the numbers of any other process."""

    _is_due = True

    def lose(self) -> None:
        self._is_due = True

    def ensure(self) -> None:
        if self._is_due:
            self._is_due = False
            for group in _GLOBAL:
                notebook_settings.waiting.table.pop(group, None)
            Seeds({}, []).apply()


independence = Independence()


def block_size(items: int) -> int:
    """How many items of a map share a stream. A chunk must hold whole blocks."""
    return -(-items // _MOST_BLOCKS)


class SeededItems(list[Any]):
    """A chunk of a map, which seeds the generators before each block."""

    def __init__(self, items: Sequence[Any], seeds: Seeds, first: int, size: int) -> None:
        super().__init__(items)
        self._seeds, self._first, self._size = seeds, first, size

    def __iter__(self) -> Iterator[Any]:
        for index, item in enumerate(super().__iter__(), self._first):
            if index % self._size == 0:
                self._seeds.apply(1 + index // self._size, starts_job=index == self._first)
            yield item
