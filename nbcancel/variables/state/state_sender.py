"""Packs a notebook's modules and settings for a worker, at the start of a job's pickle."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nbcancel._util import HelperThread, debug, describe_error
from nbcancel.cancel import call_interruptibly
from nbcancel.variables.modules import origins, versions
from nbcancel.variables.modules.used_names import Usage
from nbcancel.variables.pickling.digests import digest_of
from nbcancel.variables.pickling.packing import Packer, why_not
from nbcancel.variables.settings.detection.tracking import tracker
from nbcancel.variables.settings.libraries.library import Reach
from nbcancel.variables.settings.store import Place, Reading, notebook_settings

from .process_state import process
from .selection import PlainState, Selection

#: The modules whose settings affect even code that uses no module.
BARE = frozenset({"builtins", "gc", "locale", "sys", "time", "warnings"})
_NO_LIBRARY = {"0", "__main__", "builtins", "copyreg", "nbcancel"}


class SentState(NamedTuple):
    """What the worker's ``WorkerState`` needs besides the pickle."""

    state: PlainState
    reach: Reach
    #: For each place that is in the pickle or could not be: differs once its value does.
    identities: dict[Place, Any]
    #: The job can reach no module but ``BARE``, so the rest of the settings were left out.
    is_bare: bool


class _SenderHistory:
    """What the senders remember from one job to the next."""

    def __init__(self) -> None:
        self.told: set[str] = set()
        #: The digests of values in whose place a worker keeps its own, and how often they changed.
        self.digests: dict[Place, bytes | None] = {}
        self.editions: dict[Place, int] = {}


_history = _SenderHistory()


def uses_no_module(met: Iterable[object], usage: Usage) -> bool:
    """Whether a job needs only the settings of ``BARE``, given the modules that it has ``met``."""
    is_open_ended = usage.everything or usage.evaluates or "__import__" in usage.reads
    is_plain = _NO_LIBRARY.issuperset(map(origins.package_of, met))
    return is_plain and not (is_open_ended or usage.packages)


class StateSender:
    """Packs one job's state. Start each pickle with ``dump``, and again if ``needs_more``."""

    def __init__(
        self,
        namespace: dict[str, Any],
        device: str | None,
        *,
        seeds: bool,
        is_call: bool = False,
        is_bare: bool = True,
    ) -> None:
        """``is_bare`` is a guess, as by ``uses_no_module``. A wrong True only costs time."""
        self._namespace, self._seeds, self._is_call = namespace, seeds, is_call
        self._reach = Reach.FAR if process.is_far(device) else Reach.NEAR
        #: By place, why its value could not be packed.
        self.unsent: dict[Place, str] = {}
        self._done: set[Place] = set()
        self._read(is_bare=is_bare)

    def _read(self, *, is_bare: bool) -> None:
        tracker.find_settings(self._namespace, () if is_bare else None)
        # Threads of ours pack the chunks of a map, and the replays of setup cells.
        in_cell = not isinstance(threading.current_thread(), HelperThread)
        self.reading = notebook_settings.read(
            self._reach, seeds=self._seeds, in_cell=in_cell, of=BARE if is_bare else ()
        )
        self._is_bare, self.selection = is_bare, Selection(self.reading)
        self._secrets = self._take_secrets() if self._reach is Reach.FAR else Reading()

    def dump(self, packer: Packer) -> dict[Place, Any] | None:
        """The values in the order of the pickle, or None if one has failed and spoilt that."""
        values = self.selection.values
        due = {p: v for p, v in values.items() if p not in self._done and p not in self.unsent}
        for place, value in due.items():
            try:
                call_interruptibly(packer.dump_checked, value, copies_locks=True)
            except MemoryError as error:
                raise MemoryError(f"{place} cannot be sent to a worker: {why_not(error)}") from None
            except Exception as error:
                debug("a value in %s is not sent: %s", place.module, describe_error(error))
                self.unsent[place] = why_not(error)
                return None
        return due

    def needs_more(self, met: Collection[object], usage: Usage, has_handles: bool = False) -> bool:
        """Whether the job turns out to need state that is not in the pickle yet."""
        count = len(self.selection.values)
        if self._is_bare:
            if not has_handles and uses_no_module(met, usage):
                return False
            self._read(is_bare=False)
        self._add_secrets(met, usage)
        return self.selection.add_modules(met, usage) or len(self.selection.values) != count

    def finish(self, met: Iterable[object], usage: Usage) -> SentState:
        """Raises ``ImportError`` if the job would use a package that has changed on disk."""
        if self._reach is Reach.NEAR:
            used = [*filter(origins.is_library, (*met, *usage.packages))]
            if changed := tracker.versions.changed_under([*used, *self.selection.imports()]):  # type: ignore[list-item]
                debug("a job is refused, as %s changed on disk", changed)
                raise ImportError(
                    f"Nothing was run, as {versions.describe(changed)} changed on disk after the "
                    "notebook had imported it, and a worker would load the new version. "
                    "A full reset (%reset_devices --deep) loads that in the notebook too, and "
                    "keeps your variables."
                )
        values = {p: v for p, v in self.selection.values.items() if p not in self._done}
        self._done.update(values)
        identities = {place: self._identity(place, value) for place, value in values.items()}
        return SentState(self.selection.take(), self._reach, identities, self._is_bare)

    def notes(self) -> list[str]:
        """What differs in the worker, the first time that it does."""
        differing = {str(p): f"it cannot be sent: {why}" for p, why in self.unsent.items()}
        reasons = (tracker.not_kept | differing).items()
        notes = [f"a worker does not get the notebook's {name} ({why})" for name, why in reasons]
        notes = [note for note in notes if note not in _history.told]
        _history.told.update(notes)
        return notes

    def note_kept(self, places: Iterable[Place]) -> None:
        """A worker keeps values of its own there, until the notebook's change."""
        for place in places:
            if place in self.selection.values:
                _history.digests[place] = digest_of(self.selection.values[place], self._namespace)

    def _identity(self, place: Place, value: Any) -> Any:
        if self._is_call:  # a worker's own changes last until the notebook's value has changed
            return digest_of(value, self._namespace) or id(value)
        digests = _history.digests
        if place in digests and digests[place] != digest_of(value, self._namespace):
            del digests[place]
            _history.editions[place] = _history.editions.get(place, 0) + 1
        return id(value), _history.editions.get(place, 0)

    def _take_secrets(self) -> Reading:
        """``client.api_key = ...`` goes to another machine only with a job that uses ``client``."""
        table, values = self.selection.table, self.selection.values
        return Reading(
            {group: table.pop(group) for group in list(table) if not group[1]},
            {place: values.pop(place) for place in list(values) if not place.library},
        )

    def _add_secrets(self, met: Iterable[object], usage: Usage) -> None:
        table, objects = self._secrets.table, self._secrets.objects
        if not table:
            return
        used = {*map(origins.package_of, (*met, *usage.packages, *self.selection.imports()))}
        used.add("builtins")
        groups = [group for group in table if origins.package_of(group[0]) in used]
        self.selection.table.update({group: table.pop(group) for group in groups})
        places = [place for place in objects if place.group in groups]
        self.selection.values.update({place: objects.pop(place) for place in places})
