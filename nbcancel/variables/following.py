"""A worker's side of the notebook's modules and settings: takes them on, and finds what changed.

Invariant: a job starts from the notebook's state, whatever earlier jobs left. The exception is a
value that a step made and could not send back, such as a connection in a module: the worker *keeps*
it for as long as the notebook's value in that place stays the same.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

from . import process, state
from .modules import origins, scanning
from .modules.loaded import Loaded, registry
from .paths import ABSENT, OVERLOADS, Marker
from .places import Place
from .sending import Sent
from .settings import LIBRARIES, seeds
from .settings.library import Reach
from .table import Reading, settings
from .tracking import tracker


class Follower:
    def __init__(self) -> None:
        self._reach = Reach.NEAR
        self._before = Reading()
        self._wanted = Reading()
        self._modules: dict[str, tuple[Loaded, dict[Any, Any]]] = {}
        #: As in ``Sent``.
        self._identities: dict[Place, Any] = {}
        self._kept: dict[Place, Any] = {}
        self._held_back: dict[Place, Any] = {}
        #: What each place held before a job first changed it, and whether that is frozen.
        self._originals: dict[Place, tuple[Any, bool]] = {}

    def begin(self, sent: Sent) -> None:
        """Call it before the job's pickle is loaded."""
        wanted, self._reach, self._identities = sent
        self._modules, self._held_back = {}, {}
        self._wanted, settings.waiting = Reading(wanted.table), Reading()
        tracker.imported_already, tracker.on_import = wanted.packages, str
        self._kept = {p: was for p, was in self._kept.items() if self._in_notebook(p) == was}
        for place in self._kept:
            wanted.table.get(place.group, {}).pop(place.key, None)
        for place, (value, is_frozen) in list(self._originals.items()):
            if place.key not in wanted.table.get(place.group, ()) and place not in self._kept:
                settings.put(place, value, is_frozen=is_frozen)
                del self._originals[place]
        self._write_table()
        self.add(sent)

    def add(self, sent: Sent) -> None:
        """For modules that come with a later pickle of the same job."""
        self._identities |= sent.identities
        if (
            sent.state.modules
            and (notes := state.install_modules(sent.state, self._kept)) is not None
        ):
            process.apply_again()
            self._write_table()
            for note in notes:
                settings.on_failure(note)

    def put(self, place: Place, value: Any) -> None:
        if place in self._kept:
            return
        if state.must_wait_for_variables(place):
            self._held_back[place] = value
        else:
            self._put(place, value)

    def _put(self, place: Place, value: Any) -> None:
        if not state.is_module_state(place):
            self._note_original(place, self._before)
        settings.put(place, value)

    def has_loaded(self, sent: Sent) -> None:
        """Call it once the variables are bound."""
        while self._held_back:
            self._put(*self._held_back.popitem())
        for module in sent.state.modules:
            if loaded := registry.get(module.code.name):
                self._modules[loaded.name] = loaded, loaded.contents()

    def start_job(self, *, has_loaded_values: bool) -> None:
        """Loading may have drawn random numbers, or imported a library that has settings."""
        if has_loaded_values:
            self._write_table()
        tracker.on_import = self._on_import

    def prepare_for(self, scan: scanning.Scan, namespace: dict[str, Any]) -> None:
        """Remember the attributes that a cell is about to assign."""
        tracker.add_scan(scan)
        if scan.assigned:
            self._before = state.read_settings(namespace, self._reach)

    def changes(
        self, namespace: dict[str, Any], packages: Iterable[str], *, seeds: bool
    ) -> Reading:
        """What the job did to the settings and to the modules that it was given."""
        tracker.on_import = str
        tracker.find_settings(namespace, packages)
        changes = settings.read(self._reach).changes_since(self._before)
        for group in list(changes.table):
            if group[1] and LIBRARIES[group[1]].spawn and not seeds:
                del changes.table[group]
        for place in (*changes.places(), *changes.objects):
            self._note_original(place, self._before)
        for name, (loaded, before) in self._modules.items():
            if registry.get(name) is loaded:
                now = dict.fromkeys(before, ABSENT) | loaded.contents()
                changes.objects |= {
                    Place(name, "", path): value
                    for path, value in now.items()
                    if not _is_unchanged(path, before.get(path, ABSENT), value)
                    and not _is_implied(path, value, now)
                }
        return changes

    def modules_given(self) -> list[str]:
        """Those of the notebook's modules that the job has not reloaded."""
        return [name for name, (was, _) in self._modules.items() if registry.get(name) is was]

    def modules_reloaded(self) -> list[str]:
        return [name for name, (was, _) in self._modules.items() if registry.get(name) is not was]

    def kept(self) -> set[Place]:
        return set(self._kept)

    def values(self) -> dict[Place, Any]:
        """What the places held when the job started, whether they were sent or are kept."""
        modules = ((name, contents) for name, (_, contents) in self._modules.items())
        state = {Place(name, "", p): v for name, held in modules for p, v in held.items()}
        return {p: v for p, v in (self._before.objects | state).items() if type(v) is not Marker}

    def keep(self, place: Place) -> bool:
        """Returns whether that is news."""
        is_news = place not in self._kept
        self._kept[place] = self._in_notebook(place)
        return is_news

    def _in_notebook(self, place: Place) -> Any:
        return self._identities.get(place, self._wanted.get(place))

    def _write_table(self) -> None:
        now = self._before = settings.read(self._reach)
        written = set()
        for place, value in now.differences(self._wanted.table):
            self._note_original(place, now)
            settings.put(place, value, is_frozen=True)
            written.add(place.module)
        if written:
            self._on_import(written)

    def _note_original(self, place: Place, before: Reading) -> None:
        if place in self._originals or (place.library and place.key == seeds.STATE):
            return
        if place.library:
            if place.group in before.table and origins.is_library(place.module):
                self._originals[place] = before.get(place), place not in before.objects
        elif place in tracker.defaults:
            self._originals[place] = tracker.defaults[place], False
        elif place.key in before.table.get(place.group, ()) or place in before.objects:
            self._originals[place] = before.get(place), place not in before.objects
        elif place in self._identities or place.key in self._wanted.table.get(place.group, ()):
            with contextlib.suppress(Exception):
                self._originals[place] = place.read(), False

    def _on_import(self, modules: Collection[str]) -> None:
        """What these modules hold now is not the job's doing."""
        now, before = settings.read(self._reach, of=modules), self._before
        before.table |= now.table
        before.objects = {p: v for p, v in before.objects.items() if p.module not in modules}
        before.objects |= now.objects


def _is_unchanged(path: Any, old: Any, new: Any) -> bool:
    return old is new or (path[-1] == OVERLOADS and old == new)


def _is_implied(path: Any, value: Any, contents: dict[Any, Any]) -> bool:
    """Whether it is only a part of a definition that has been replaced."""
    outer = (contents.get(path[:length], Marker.AS_DEFINED) for length in range(1, len(path)))
    return value is ABSENT and any(each is not Marker.AS_DEFINED for each in outer)


follower = Follower()
