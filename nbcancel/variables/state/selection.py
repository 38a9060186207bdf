"""Chooses the modules and settings that a transfer takes along, and installs those modules."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbcancel.variables.modules import installing, origins
from nbcancel.variables.modules.installing import Code
from nbcancel.variables.modules.loaded import UserModule, user_modules
from nbcancel.variables.modules.paths import Marker, Path
from nbcancel.variables.modules.used_names import Usage
from nbcancel.variables.settings.libraries import LIBRARIES
from nbcancel.variables.settings.libraries.library import Reach
from nbcancel.variables.settings.libraries.python import autoreload_is_on
from nbcancel.variables.settings.store import Place, Reading, Table, notebook_settings

# With these, code can reach a module that it does not name.
_REACH_ANY_MODULE = {"import_module", "__import__", "modules", "load", "loads", "read_pickle"}


class SentModule(NamedTuple):
    """A user's module: its source, and the paths of its definitions and of its state."""

    code: Code
    defined: list[Path]
    others: list[Path]


class PlainState(NamedTuple):
    """The part of the state that needs no pickle of ours."""

    table: Table
    modules: list[SentModule]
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
        self.modules: dict[str, SentModule] = {}
        self._unsent: list[UserModule] = []

    def add_modules(self, met: Iterable[object], usage: Usage | None = None) -> bool:
        """Take in those that a packer has ``met`` or code mentions. Returns whether any is new."""
        names = user_modules.names() if user_modules.is_on else ()
        if not (users := {*names} - {*self.modules, *self._without}):
            return False
        wanted = users.intersection(met)
        if usage is not None:
            words = usage.attributes | usage.words | usage.reads
            takes_all = usage.everything or not _REACH_ANY_MODULE.isdisjoint(words)
            wanted |= users if takes_all else _mentioned(users, words)
        count = len(self.modules)
        while wanted:
            users.discard(name := wanted.pop())
            if loaded := user_modules.get(name):
                self._add(loaded)
                wanted |= _mentioned(users, loaded.names) | (users & {name.rpartition(".")[0]})
        return len(self.modules) > count

    def _add(self, loaded: UserModule) -> None:
        contents = loaded.contents()
        defined = [path for path, value in contents.items() if value is Marker.AS_DEFINED]
        others = {path: value for path, value in contents.items() if value is not Marker.AS_DEFINED}
        self.modules[loaded.name] = SentModule(Code.of(loaded), defined, list(others))
        self.values |= {Place(loaded.name, "", path): value for path, value in others.items()}
        self._unsent.append(loaded)

    def imports(self) -> set[str]:
        """The modules that the chosen ones import."""
        chosen = filter(None, map(user_modules.get, self.modules))
        return {name for loaded in chosen for name in loaded.scan.modules}

    def take(self) -> PlainState:
        """With the modules that have been added since the last time."""
        unsent, self._unsent = sorted(self._unsent, key=lambda loaded: loaded.order), []
        modules = [self.modules[loaded.name] for loaded in unsent]
        return PlainState(self.table, modules, _packages(len(sys.modules)), autoreload_is_on())


def _mentioned(modules: set[str], words: set[str]) -> set[str]:
    words = {part for word in words for part in word.split(".")}
    return {name for name in modules if name.rpartition(".")[2] in words}


@functools.lru_cache(maxsize=1)
def _packages(module_count: int) -> frozenset[str]:
    return frozenset(n for n in list(sys.modules) if "." not in n) - sys.stdlib_module_names


def install_modules(
    state: PlainState, is_left: Callable[[Place], bool] = lambda _: False
) -> list[str] | None:
    """Run the modules' source where needed. Returns as ``installing.install`` does."""
    codes = [module.code for module in state.modules]
    notes = installing.install(codes, updates_old_objects=state.is_autoreloading)
    for code, defined, others in state.modules:
        installing.reset(code.name, defined, others, lambda name, at: is_left(Place(name, "", at)))
    return notes


def identify(places: Iterable[Place]) -> dict[Place, Any]:
    """For each place, something that differs once it has another value."""
    now, found = notebook_settings.read(Reach.NEAR), {}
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
