"""What an archive holds."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

from nbcancel.variables.pickling.packing import Pickled
from nbcancel.variables.pickling.placeholders import Placeholder
from nbcancel.variables.settings.store import Name, Place
from nbcancel.variables.state.process_state import ProcessState
from nbcancel.variables.state.selection import PlainState


class Unnamed(str):
    """What to call a value that is loaded, but bound to no variable."""


@dataclass
class Extras:
    """What an archive takes along besides the variables, and how it takes what pickle cannot."""

    values: dict[str, object]
    #: By base class, what stands in for ``__reduce__``. It may return ``NotImplemented``.
    reducers: dict[type, Callable[[Any], Any]]


@dataclass
class Header:
    """What must be in place before any value is loaded."""

    process: ProcessState
    state: PlainState
    #: The places that hold a number, a text or the like.
    atoms: dict[Place, Any]
    #: The lines of the cells, for tracebacks.
    sources: dict[str, Any]
    #: Those that cells have imported, as ``import a.b`` leaves only ``a`` among the variables.
    submodules: list[str]


@dataclass
class ValueGroup:
    """Values that share objects or memory. The places come first."""

    names: list[Name]
    pickled: Pickled
    #: The smaller ones once more, each alone, in case the group fails to load.
    spares: dict[Name, Pickled]
    #: The modules that loading it imports.
    needs: list[str]
    #: It is plain data or a library, which load wherever there is room for them.
    is_plain: bool
    #: Loading it may open a file or start something, so it must be loaded only once.
    reaches_outside: bool

    @property
    def size(self) -> int:
        return sum(map(size_of, (self.pickled, *self.spares.values())))


def size_of(pickled: Pickled) -> int:
    parts = (pickled.pickles, *pickled.buffers, *(block.data for block in pickled.blocks))
    return sum(memoryview(part).nbytes for part in parts)


@dataclass
class Archive:
    """A notebook that is packed but not yet written. Its arrays are still its own memory."""

    header: Header
    groups: list[ValueGroup] = field(default_factory=list)
    #: What will be missing or different, and why.
    lost: dict[str, str] = field(default_factory=dict)
    on_host: list[str] = field(default_factory=list)
    #: The installed packages that have changed on disk, in words.
    new_versions: str = ""

    def write(self, file: IO[bytes]) -> None:
        for part in (self.header, *self.groups, None):
            pickle.dump(part, file, 5)
        file.flush()


class KeptOnHost(Placeholder):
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


class NotLoaded(Placeholder):
    """Stands for a value whose loading was stopped, so that a Stop costs no data."""

    __slots__ = ("_load", "_name")

    def __init__(self, name: str, load: Callable[[], dict[Name, Any]]) -> None:
        self._name, self._load = name, load

    def fetch(self) -> Any:
        """Load the value now."""
        return self._load()[self._name]

    def _refusal(self, kind: type[Exception] = TypeError) -> Exception:
        return kind(f"loading {self._name} was stopped: run {self._name} = {self._name}.fetch()")

    def __repr__(self) -> str:
        return f"<Handle {self._name}, not loaded yet>"

    def __reduce__(self) -> Any:
        raise self._refusal(pickle.PicklingError)
