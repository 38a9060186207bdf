"""All that belongs to a notebook besides its variables: its own modules, and its settings.

The receiver puts them in place in this order, before it loads any variable:

1. the plain settings, as a module's top level or a value's loading may depend on them;
2. the user's modules, from their source, and the plain settings again, which that may have reset;
3. the values of *places*, that is the modules' state and the settings that are objects. These are
   in one pickle with the variables, so that both can refer to the same objects.

Of the last, a patch or a formatter is held back until the variables that it may use are there.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .modules import installing, origins
from .modules.installing import Code
from .modules.loaded import Loaded, registry
from .paths import Marker, Path
from .places import Place
from .settings import LIBRARIES
from .settings.interpreter import autoreload_is_on
from .settings.library import Reach
from .table import Reading, Table, settings
from .usage import Usage

# With these, code can reach a module that it does not name.
_REACH_ANY_MODULE = {"import_module", "__import__", "modules", "load", "loads", "read_pickle"}


class Module(NamedTuple):
    code: Code
    defined: list[Path]
    others: list[Path]


class State(NamedTuple):
    """The part that needs no pickle of ours."""

    table: Table
    modules: list[Module]
    #: The top-level packages that the sender has imported.
    packages: frozenset[str]
    is_autoreloading: bool


class Selection:
    """Chooses the state that one transfer takes along: the settings, and the modules it uses."""

    def __init__(self, reading: Reading, without: Iterable[str] = ()) -> None:
        """``without`` are modules that the receiver has as they are here."""
        self._without = set(without)
        self.table = dict(reading.table)
        #: To be packed before the variables.
        self.values: dict[Place, Any] = dict(reading.objects)
        self.modules: dict[str, Module] = {}
        self._unsent: list[Loaded] = []

    def add_modules(self, met: Iterable[object], usage: Usage | None = None) -> bool:
        """Take in those that a packer has ``met`` or code mentions. Returns whether any is new."""
        if not registry.is_on or not (
            users := {*registry.names()} - {*self.modules, *self._without}
        ):
            return False
        wanted = users.intersection(met)
        if usage is not None:
            words = usage.attributes | usage.words | usage.reads
            takes_all = usage.everything or not _REACH_ANY_MODULE.isdisjoint(words)
            wanted |= users if takes_all else _mentioned(users, words)
        count = len(self.modules)
        while wanted:
            users.discard(name := wanted.pop())
            if loaded := registry.get(name):
                self._add(loaded)
                wanted |= _mentioned(users, loaded.names) | (users & {name.rpartition(".")[0]})
        return len(self.modules) > count

    def _add(self, loaded: Loaded) -> None:
        contents = loaded.contents()
        defined = [path for path, value in contents.items() if value is Marker.AS_DEFINED]
        others = {path: value for path, value in contents.items() if value is not Marker.AS_DEFINED}
        self.modules[loaded.name] = Module(Code.of(loaded), defined, list(others))
        self.values |= {Place(loaded.name, "", path): value for path, value in others.items()}
        self._unsent.append(loaded)

    def imports(self) -> set[str]:
        """The modules that the chosen ones import."""
        chosen = filter(None, map(registry.get, self.modules))
        return {name for loaded in chosen for name in loaded.scan.modules}

    def take(self) -> State:
        """With the modules that have been added since the last time."""
        unsent, self._unsent = sorted(self._unsent, key=lambda loaded: loaded.order), []
        modules = [self.modules[loaded.name] for loaded in unsent]
        return State(self.table, modules, _packages(), autoreload_is_on())


def _mentioned(modules: set[str], words: set[str]) -> set[str]:
    words = {part for word in words for part in word.split(".")}
    return {name for name in modules if name.rpartition(".")[2] in words}


class _Packages:
    def __init__(self) -> None:
        self._count, self._names = 0, frozenset[str]()

    def __call__(self) -> frozenset[str]:
        if self._count != len(sys.modules):
            names = {name for name in list(sys.modules) if "." not in name}
            self._count, self._names = len(sys.modules), frozenset(names - sys.stdlib_module_names)
        return self._names


_packages = _Packages()


def install_modules(
    state: State, is_left: Callable[[Place], bool] = lambda _: False
) -> list[str] | None:
    """The second step above, short of the settings. Returns as ``installing.install`` does."""
    codes = [module.code for module in state.modules]
    notes = installing.install(codes, updates_old_objects=state.is_autoreloading)
    for code, defined, others in state.modules:
        installing.reset(
            code.name, defined, others, functools.partial(_is_left, is_left, code.name)
        )
    return notes


def _is_left(is_left: Callable[[Place], bool], module: str, path: Path) -> bool:
    return is_left(Place(module, "", path))


def identify(places: Iterable[Place]) -> dict[Place, Any]:
    """For each, something that differs once it has another value."""
    now, found = settings.read(Reach.NEAR), {}
    for place in places:
        value = place.read() if is_module_state(place) else now.get(place)
        is_object = is_module_state(place) or place in now.objects
        found[place] = id(value) if is_object else value
    return found


def must_wait_for_variables(place: Place) -> bool:
    """Whether its value may be a function of the notebook that a library would call too soon."""
    is_needed = bool(place.library) and LIBRARIES[place.library].is_needed_to_load
    return not (is_needed or is_module_state(place))


def is_module_state(place: Place) -> bool:
    return not place.library and origins.is_users(place.module)
