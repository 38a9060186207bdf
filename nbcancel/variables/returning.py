"""What a ``%%step`` cell did to modules and settings, on its way back from the worker."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from . import residents
from .following import follower
from .messages import Request
from .places import Place
from .state import Selection, State
from .table import Reading
from .tracking import tracker


class ReturnedState:
    """Make it when the cell has ended. A value that cannot travel never becomes a handle here.

    A module must go on working in the notebook, so each side keeps its own value instead.
    """

    def __init__(self, namespace: dict[str, Any], request: Request, unsent: set[Place]) -> None:
        """The notebook could not send what it has in the places ``unsent``."""
        told = dict(tracker.not_kept)
        changes = follower.changes(namespace, request.libraries, seeds=not request.is_background)
        #: The places whose values stay here.
        self.kept: dict[Place, None] = {}
        self.notes = [
            f"the notebook does not get the step's {name} ({why})"
            for name, why in tracker.not_kept.items() - told.items()
        ]
        for place in unsent.intersection([*changes.objects, *changes.places()]):
            changes.objects.pop(place, None)
            changes.table.get(place.group, {}).pop(place.key, None)
            self.keep(place, "the notebook's own cannot be pickled")
        if request.own_places is not None:
            for place in {*request.own_places} & {*changes.objects, *changes.places()}:
                follower.keep(place)
        #: What each place holds now.
        self.values = follower.values() | changes.objects
        self._skipped = unsent | follower.kept() - changes.objects.keys()
        self._changed = changes.objects
        self._is_replay = request.own_places is not None
        changes = Reading() if self._is_replay else changes
        self._selection = Selection(Reading(changes.table), without=follower.modules_given())
        self._state = self._selection.take()
        self.add_modules([*follower.modules_reloaded(), *request.imports])

    def keep(self, place: Place, why: BaseException | str) -> None:
        self.kept[place] = None
        if follower.keep(place):
            reason = why if isinstance(why, str) else residents.reason_for(why)
            self.notes.append(f"the step's {place} stays in the worker, as {reason}")

    def keep_what_cannot_travel(self, sorter: residents.Sorter) -> None:
        for place, value in self.values.items():
            if type(value) in residents.ATOMS or place in self.kept or place in self._skipped:
                continue
            is_new = place in self._changed
            if error := sorter.obstacle(value, tolerant=True, copies_locks=is_new):
                self.keep(place, error)

    def add_modules(self, met: Iterable[object]) -> bool:
        """Take in the user's modules that the reply needs. Returns whether any is new."""
        if not self._selection.add_modules(met):
            return False
        self._state = self._state._replace(
            modules=self._state.modules + self._selection.take().modules
        )
        sorter = residents.Sorter(is_twin=lambda value: False)
        for place, value in self._selection.values.items():
            if place not in self._changed:
                if error := sorter.obstacle(value, tolerant=True, copies_locks=True):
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

    def plain(self) -> State:
        return self._state
