"""Packs a notebook's modules and settings for a worker, at the start of a job's pickle."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nbcancel._util import HelperThread, suppress_and_log
from nbcancel.cancel import call_interruptibly

from . import process
from .modules import origins, versions
from .packing import Packer, why_not
from .places import Place
from .settings.library import Reach
from .signatures import Signer
from .state import Selection, State
from .table import Reading, settings
from .tracking import tracker
from .usage import Usage

#: The modules whose settings affect even code that uses no module.
BARE = frozenset({"builtins", "gc", "locale", "sys", "time", "warnings"})
_NO_LIBRARY = {"0", "__main__", "builtins", "copyreg", "nbcancel"}


class Sent(NamedTuple):
    """What the worker's ``Follower`` needs besides the pickle."""

    state: State
    reach: Reach
    #: For each place that is in the pickle or could not be: differs once its value does.
    identities: dict[Place, Any]
    #: The job can reach no module but ``BARE``, so the rest of the settings were left out.
    is_bare: bool


class _Memory:
    """What lasts from one job to the next."""

    def __init__(self) -> None:
        self.told: set[str] = set()
        #: The digests of values in whose place a worker keeps its own, and how often they changed.
        self.digests: dict[Place, bytes | None] = {}
        self.editions: dict[Place, int] = {}


_memory = _Memory()


class Sender:
    """For one job. Start each pickle with ``dump``, and start again whenever ``needs_more``."""

    def __init__(
        self, namespace: dict[str, Any], device: str | None, *, seeds: bool, is_call: bool = False
    ) -> None:
        self._namespace, self._seeds, self._is_call = namespace, seeds, is_call
        self._reach = Reach.FAR if process.is_far(device) else Reach.NEAR
        #: By place, why its value could not be packed.
        self.unsent: dict[Place, str] = {}
        self._done: set[Place] = set()
        self._read(is_bare=True)

    def _read(self, *, is_bare: bool) -> None:
        tracker.find_settings(self._namespace, () if is_bare else None)
        # Threads of ours pack the chunks of a map, and the replays of setup cells.
        in_cell = not isinstance(threading.current_thread(), HelperThread)
        self.reading = settings.read(
            self._reach, seeds=self._seeds, in_cell=in_cell, of=BARE if is_bare else ()
        )
        self._is_bare, self._selection = is_bare, Selection(self.reading)
        self._secrets = self._take_secrets() if self._reach is Reach.FAR else Reading()

    @property
    def modules(self) -> set[str]:
        return set(self._selection.modules)

    @property
    def imports(self) -> set[str]:
        return self._selection.imports()

    def dump(self, packer: Packer) -> dict[Place, Any] | None:
        """The values in the order of the pickle, or None if one has failed and spoilt that."""
        values = self._selection.values
        due = {p: v for p, v in values.items() if p not in self._done and p not in self.unsent}
        for place, value in due.items():
            try:
                with packer.copying_locks():
                    call_interruptibly(packer.dump_checked, value)
            except MemoryError as error:
                raise MemoryError(f"{place} cannot be sent to a worker: {why_not(error)}") from None
            except Exception as error:
                self.unsent[place] = why_not(error)
                return None
        return due

    def needs_more(self, met: Collection[object], usage: Usage, has_handles: bool = False) -> bool:
        """Whether the job turns out to need state that is not in the pickle yet."""
        count = len(self._selection.values)
        if self._is_bare:
            is_open_ended = usage.everything or usage.evaluates or "__import__" in usage.reads
            uses_modules = usage.packages or not _NO_LIBRARY.issuperset(
                map(origins.package_of, met)
            )
            if not (is_open_ended or uses_modules or has_handles):
                return False
            self._read(is_bare=False)
        self._add_secrets(met, usage)
        return self._selection.add_modules(met, usage) or len(self._selection.values) != count

    def finish(self, met: Iterable[object], usage: Usage) -> Sent:
        """Raises ``ImportError`` if the job would use a package that has changed on disk."""
        if self._reach is Reach.NEAR:
            used = [*filter(origins.is_library, (*met, *usage.packages))]
            if changed := tracker.versions.changed_under([*used, *self._selection.imports()]):  # type: ignore[list-item]
                raise ImportError(
                    f"Nothing was run, as {versions.describe(changed)} changed on disk after the "
                    "notebook had imported it, and a worker would load the new version. "
                    "%reset_devices --deep takes the notebook to that one, with its variables."
                )
        values = {p: v for p, v in self._selection.values.items() if p not in self._done}
        self._done.update(values)
        identities = {place: self._identity(place, value) for place, value in values.items()}
        return Sent(self._selection.take(), self._reach, identities, self._is_bare)

    def notes(self) -> list[str]:
        """What differs in the worker, the first time that it does."""
        differing = {str(p): f"it cannot be sent: {why}" for p, why in self.unsent.items()}
        notes = [
            f"a worker does not get the notebook's {name} ({why})"
            for name, why in (tracker.not_kept | differing).items()
        ]
        notes = [note for note in notes if note not in _memory.told]
        _memory.told.update(notes)
        return notes

    def note_kept(self, places: Iterable[Place]) -> None:
        """A worker keeps values of its own there, until the notebook's change."""
        for place in places:
            if place in self._selection.values:
                _memory.digests[place] = self._digest(self._selection.values[place])

    def _identity(self, place: Place, value: Any) -> Any:
        if self._is_call:  # a worker's own changes last until the notebook's value has changed
            return self._digest(value) or id(value)
        if place in _memory.digests and _memory.digests[place] != self._digest(value):
            del _memory.digests[place]
            _memory.editions[place] = _memory.editions.get(place, 0) + 1
        return id(value), _memory.editions.get(place, 0)

    def _digest(self, value: Any) -> bytes | None:
        with suppress_and_log():
            return Signer(self._namespace).digest(value)
        return None

    def _take_secrets(self) -> Reading:
        """``client.api_key = ...`` goes to another machine only with a job that uses ``client``."""
        table, values = self._selection.table, self._selection.values
        return Reading(
            {group: table.pop(group) for group in list(table) if not group[1]},
            {place: values.pop(place) for place in list(values) if not place.library},
        )

    def _add_secrets(self, met: Iterable[object], usage: Usage) -> None:
        table, objects = self._secrets.table, self._secrets.objects
        if not table:
            return
        used = {*map(origins.package_of, (*met, *usage.packages, *self._selection.imports()))}
        used.add("builtins")
        groups = [group for group in table if origins.package_of(group[0]) in used]
        self._selection.table.update({group: table.pop(group) for group in groups})
        places = [place for place in objects if place.group in groups]
        self._selection.values.update({place: objects.pop(place) for place in places})
