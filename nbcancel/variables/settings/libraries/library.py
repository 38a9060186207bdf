"""How one library's settings are read and written."""

from __future__ import annotations

import enum
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple


class Reach(enum.IntEnum):
    """How far a setting goes, and how far away a receiver is."""

    #: The interpreter that takes this one's place.
    RESTART = 0
    #: Workers on this machine.
    NEAR = 1
    #: Workers on any machine.
    FAR = 2


class Library(NamedTuple):
    """One group of a library's settings. Both functions get its module, and start no runtime."""

    module: str
    read: Callable[[Any], dict[str, Any]]
    #: Gets a key and its value, which is ``ABSENT`` for a key that ``read`` should no longer give.
    write: Callable[[Any, str, Any], object]
    reach: Reach = Reach.FAR
    #: Only the thread and the context that cells run in can see it.
    is_per_thread: bool = False
    #: Even the values that are objects must be in place before the variables are loaded.
    is_needed_to_load: bool = False
    #: For the state of a random generator: gives a new seed each time, and draws no number.
    spawn: Callable[[Any], int | None] | None = None


def of_functions(
    module: str, reach: Reach = Reach.FAR, *, is_per_thread: bool = False, **pairs: tuple[str, str]
) -> Library:
    """For settings that each have a getter and a setter, given by their dotted names."""
    return Library(
        module,
        lambda library: {key: attrgetter(getter)(library)() for key, (getter, _) in pairs.items()},
        lambda library, key, value: attrgetter(pairs[key][1])(library)(value),
        reach,
        is_per_thread,
    )
