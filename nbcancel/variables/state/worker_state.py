"""A worker's side of the notebook's modules and settings: takes them on, and finds what changed.

Invariant: a job starts from the notebook's state, whatever earlier jobs left. The exception is a
value that could not go back, such as a connection that a step opened in a module. The worker
*keeps* that for as long as the notebook's value in its place stays the same. Nothing goes back
from a function call, so a row of calls keeps all that they change, on the same terms.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from nbcancel._util import debug, suppress_and_log
from nbcancel.variables.handles import residents
from nbcancel.variables.modules import main_module, origins, scanning
from nbcancel.variables.modules.loaded import UserModule, user_modules
from nbcancel.variables.modules.paths import ABSENT, OVERLOADS, Marker
from nbcancel.variables.objects import ATOMS
from nbcancel.variables.settings.detection.tracking import tracker
from nbcancel.variables.settings.libraries import LIBRARIES, seeds
from nbcancel.variables.settings.libraries.library import Reach
from nbcancel.variables.settings.store import Place, Reading, Table, notebook_settings

from .process_state import process
from .selection import Selection, install_modules, is_module_state, must_wait_for_variables
from .state_sender import BARE, SentState


class _Given(NamedTuple):
    """The state that a call was sent."""

    table: Table
    identities: dict[Place, Any]
    sources: dict[str, bytes]

    def objects(self) -> set[Place]:
        """The places outside the user's modules."""
        return {place for place in self.identities if place.module not in self.sources}


class WorkerState:
    """Puts each job's modules and settings in place in this worker, and undoes earlier jobs'."""

    def __init__(self) -> None:
        self._reach = Reach.NEAR
        self._scope: Collection[str] = ()
        #: What the calls since the last step were sent, and what of that the present one leaves.
        self._for_calls: _Given | None = None
        self._is_left: Callable[[Place], bool] = self._is_kept
        self._before, self._module_count = Reading(), 0
        self._wanted = Reading()
        self._modules: dict[str, tuple[UserModule, dict[Any, Any]]] = {}
        #: As in ``SentState``.
        self._identities: dict[Place, Any] = {}
        self._kept: dict[Place, Any] = {}
        self._held_back: dict[Place, Any] = {}
        #: What each place held before a job first changed it, and whether that is frozen.
        self._originals: dict[Place, tuple[Any, bool]] = {}

    def begin(self, sent: SentState) -> None:
        """Write the plain settings and install the modules, before the job's pickle is loaded."""
        wanted, self._reach, self._identities, is_bare = sent
        if self._for_calls and not is_bare:  # notes what they changed, so that it is undone below
            self._for_calls, self._scope = None, ()
            self.changes(main_module.worker_namespace(), None, seeds=False)
        self._scope = BARE if is_bare else ()
        self._modules, self._held_back, self._is_left = {}, {}, self._is_kept
        self._wanted = Reading(wanted.table)
        tracker.imported_already, tracker.on_import = wanted.packages, None
        if not is_bare:
            later = [group for group in wanted.table if group[1] and group[0] not in sys.modules]
            notebook_settings.waiting = Reading({each: dict(wanted.table[each]) for each in later})
        for place, was in list(self._kept.items()):
            if self._is_sent(place) and self._in_notebook(place) != was:
                del self._kept[place]
        for place, (value, is_frozen) in list(self._originals.items()):
            is_written = place.key in wanted.table.get(place.group, ())
            if self._is_sent(place) and not is_written and place not in self._kept:
                notebook_settings.put(place, value, is_frozen=is_frozen)
                del self._originals[place]
        self._write_table()
        self.add(sent)

    def begin_call(self, sent: SentState) -> None:
        """As ``begin``, but what the calls before have changed is left in place."""
        last, table = self._for_calls, sent.state.table
        sources = {module.code.name: module.code.source for module in sent.state.modules}
        given = _Given(table, sent.identities, sources)
        objects = given.objects()
        if sent.is_bare:
            self.begin(sent)
        elif last is None or last.objects() - objects:
            self.begin(sent)
            self._for_calls = given
        else:
            self._identities, self._wanted = sent.identities, Reading(table)
            notebook_settings.write(self._wanted.changes_since(Reading(last.table)).table)
            same = {name for name, source in sources.items() if last.sources.get(name) == source}
            self._is_left = lambda place: (
                (place.module in same or place in objects)
                and last.identities.get(place) == sent.identities.get(place)
            )
            self.add(sent)
            others = {p: was for p, was in last.identities.items() if p.module not in sources}
            self._for_calls = _Given(table, others | sent.identities, last.sources | sources)

    def _is_sent(self, place: Place) -> bool:
        """Whether this job has been told what the notebook has there."""
        if is_module_state(place):
            return place in self._identities
        return not self._scope or place.module in self._scope

    def _is_kept(self, place: Place) -> bool:
        return place in self._kept

    def add(self, sent: SentState) -> None:
        """For modules that come with a later pickle of the same job."""
        self._identities |= sent.identities
        notes = install_modules(sent.state, self._is_left) if sent.state.modules else None
        if notes is not None:
            process.apply_again()
            self._write_table()
            for note in notes:
                notebook_settings.on_failure(note)

    def put(self, place: Place, value: Any) -> None:
        if self._is_left(place):
            return
        if must_wait_for_variables(place):
            self._held_back[place] = value
        else:
            self._put(place, value)

    def _put(self, place: Place, value: Any) -> None:
        if not is_module_state(place):
            self._remember([place.module])  # loading may have imported it
            self._note_original(place, self._before)
        notebook_settings.put(place, value)

    def put_the_rest(self) -> None:
        """Write the places that had to wait for the variables."""
        while self._held_back:
            self._put(*self._held_back.popitem())

    def has_loaded(self, sent: SentState) -> None:
        """As ``put_the_rest``, and remember the modules' contents for ``changes``."""
        self.put_the_rest()
        for module in sent.state.modules:
            if loaded := user_modules.get(module.code.name):
                self._modules[loaded.name] = loaded, loaded.contents()

    def start_cell(self, scan: scanning.Scan, namespace: dict[str, Any]) -> None:
        """Remember what the cell starts from, and the attributes that it is about to assign."""
        tracker.add_scan(scan)
        if scan.assigned:
            tracker.find_settings(namespace, ())
        if self._module_count != len(sys.modules):  # an import may have changed anything
            self._write_table()
        elif not self._scope:  # loading may have drawn random numbers
            self._write_table({"random", "numpy.random", "torch", "tensorflow", "keras"})
        if changed := {*notebook_settings.followed, *(place.module for place in self._identities)}:
            self._remember(changed & {*self._scope} if self._scope else changed)
        tracker.on_import = self._remember

    def changes(
        self, namespace: dict[str, Any], packages: Iterable[str] | None, *, seeds: bool
    ) -> Reading:
        """What the job did to the settings and to the modules that it was given.

        ``packages`` are those that it used, or None for all.
        """
        tracker.on_import = None
        tracker.find_settings(namespace, () if self._scope else packages)
        changes = notebook_settings.read(self._reach, of=self._scope).changes_since(self._before)
        for group in list(changes.table):
            if group[1] and LIBRARIES[group[1]].spawn and not seeds:
                del changes.table[group]
        for place in (*changes.places(), *changes.objects):
            self._note_original(place, self._before)
        for name, (loaded, before) in self._modules.items():
            if user_modules.get(name) is loaded:
                now = dict.fromkeys(before, ABSENT) | loaded.contents()
                for path, value in now.items():
                    if _is_change(path, before.get(path, ABSENT), now):
                        changes.objects[Place(name, "", path)] = value
        return changes

    def modules_given(self) -> list[str]:
        """Those of the notebook's modules that the job has not reloaded."""
        return [name for name, (was, _) in self._modules.items() if user_modules.get(name) is was]

    def modules_reloaded(self) -> list[str]:
        given = self.modules_given()
        return [name for name in self._modules if name not in given]

    def kept(self) -> set[Place]:
        return set(self._kept)

    def values(self) -> dict[Place, Any]:
        """What the places held when the job started, whether they were sent or are kept."""
        modules = ((name, contents) for name, (_, contents) in self._modules.items())
        state = {Place(name, "", p): v for name, held in modules for p, v in held.items()}
        return {p: v for p, v in (self._before.objects | state).items() if type(v) is not Marker}

    def keep(self, place: Place) -> bool:
        """Let the place keep its value in this worker. Returns whether that is news."""
        is_news = place not in self._kept
        self._kept[place] = self._in_notebook(place)
        return is_news

    def _in_notebook(self, place: Place) -> Any:
        return self._identities.get(place, self._wanted.get(place))

    def _write_table(self, modules: Collection[str] = ()) -> None:
        if modules:
            self._remember(modules)
        else:
            self._before = notebook_settings.read(self._reach, of=self._scope)
            self._module_count = len(sys.modules)
        wanted = self._wanted.table
        table = {group: wanted[group] for group in wanted if not modules or group[0] in modules}
        written = set()
        for place, value in self._before.differences(table):
            if place not in self._kept:
                self._note_original(place, self._before)
                notebook_settings.put(place, value, is_frozen=True)
                written.add(place.module)
        self._remember(written)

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
            with suppress_and_log():
                self._originals[place] = place.read(), False

    def _remember(self, modules: Collection[str]) -> None:
        """What these modules hold now is not the job's doing."""
        if not modules:
            return
        now, before = notebook_settings.read(self._reach, of=modules), self._before
        before.table |= now.table
        before.objects = {p: v for p, v in before.objects.items() if p.module not in modules}
        before.objects |= now.objects


def _is_change(path: Any, old: Any, now: dict[Any, Any]) -> bool:
    """Whether the value differs, and not only as a part of a definition that has been replaced."""
    if old is (new := now[path]) or (path[-1] == OVERLOADS and old == new):
        return False
    outer = (now.get(path[:length], Marker.AS_DEFINED) for length in range(1, len(path)))
    return new is not ABSENT or all(each is Marker.AS_DEFINED for each in outer)


worker_state = WorkerState()


class WantedState(NamedTuple):
    """What the notebook wants back of the state that a step changes."""

    #: The modules that the cell uses, or None if that cannot be told.
    libraries: list[str] | None
    imports: list[str]
    seeds: bool
    #: For a setup cell that is run again: the places in which each worker has its own value.
    own_places: list[Place] | None


class ReturnedState:
    """What a cell that has just ended did to modules and settings, on its way back.

    A value that cannot travel never becomes a handle here. A module must go on working in the
    notebook, so each side keeps its own value instead.
    """

    def __init__(self, namespace: dict[str, Any], wanted: WantedState, unsent: set[Place]) -> None:
        """The notebook could not send what it has in the places ``unsent``."""
        told = dict(tracker.not_kept)
        changes = worker_state.changes(namespace, wanted.libraries, seeds=wanted.seeds)
        #: The places whose values stay here.
        self.kept: dict[Place, None] = {}
        news = tracker.not_kept.items() - told.items()
        self.notes = [
            f"the notebook does not get the worker's {name} ({why})" for name, why in news
        ]
        for place in unsent.intersection([*changes.objects, *changes.places()]):
            changes.objects.pop(place, None)
            changes.table.get(place.group, {}).pop(place.key, None)
            self.keep(place, "the notebook's own cannot be copied")
        if wanted.own_places is not None:
            for place in {*wanted.own_places} & {*changes.objects, *changes.places()}:
                worker_state.keep(place)
        #: What each place holds now.
        self.values = worker_state.values() | changes.objects
        self._skipped = unsent | worker_state.kept() - changes.objects.keys()
        self._changed = changes.objects
        self._is_replay = wanted.own_places is not None
        changes = Reading() if self._is_replay else changes
        self._selection = Selection(Reading(changes.table), without=worker_state.modules_given())
        #: The part that needs no pickle of ours.
        self.plain = self._selection.take()
        self.add_modules([*worker_state.modules_reloaded(), *wanted.imports])

    def keep(self, place: Place, why: BaseException | str) -> None:
        self.kept[place] = None
        if worker_state.keep(place):
            debug("a value in %s stays in the worker", place.module)
            reason = why if isinstance(why, str) else residents.reason_for(why)
            self.notes.append(f"{place} stays in the worker, as {reason}")

    def keep_what_cannot_travel(self, finder: residents.ResidentFinder) -> None:
        for place, value in self.values.items():
            if type(value) in ATOMS or place in self.kept or place in self._skipped:
                continue
            is_new = place in self._changed
            if error := finder.obstacle(value, tolerant=True, copies_locks=is_new):
                self.keep(place, error)

    def add_modules(self, met: Iterable[object]) -> bool:
        """Take in the user's modules that the reply needs. Returns whether any is new."""
        if not self._selection.add_modules(met):
            return False
        modules = self.plain.modules + self._selection.take().modules
        self.plain = self.plain._replace(modules=modules)
        finder = residents.ResidentFinder()
        for place, value in self._selection.values.items():
            if place not in self._changed:
                if error := finder.obstacle(value, tolerant=True, copies_locks=True):
                    self.keep(place, error)
                self.values[place] = self._changed[place] = value
        return True

    def to_send(self, replaced: Collection[int]) -> dict[Place, Any]:
        """The places that have a new value, or one whose twin cannot be patched."""
        return {
            place: value
            for place, value in self.values.items()
            if (place in self._changed or id(value) in replaced)
            and place not in self.kept
            and not (self._is_replay and place.module not in self._selection.modules)
        }
