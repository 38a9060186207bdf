"""Groups that are not loaded yet, and the placeholders that their names hold meanwhile.

Whoever runs the user's code loads what it names beforehand, so the code gets the real values. Any
use that nobody could foresee, as by a signal handler, reaches a placeholder, which loads its
value then and passes the use on.

Invariant: a group keeps its bytes until each of its names has a value, so a Stop or a failure costs
nothing, and the next use tries again. It is freed with its last placeholder.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from nbcancel._util import ForkSafeLock, clock, debug, describe_error, list_names
from nbcancel.cancel import DeviceLost, call_interruptibly, shield, summarize
from nbcancel.steps import current_step
from nbcancel.variables.pending import Pending, loaded
from nbcancel.variables.pickling.packing import Pickled, Unpacker, collector_paused
from nbcancel.variables.pickling.reducers.sides import Receiver
from nbcancel.variables.settings.store import Name, Place, loggable, notebook_settings
from nbcancel.variables.state.selection import must_wait_for_variables

from . import imports
from .contents import Shared, ValueGroup
from .storing import FileStore, MappedStore, read_pickled

_QUIET_SECONDS = 1.0

_loading = ForkSafeLock()
#: The groups with a place whose module is not imported yet.
_for_modules: list[Deferred] = []
_alive: weakref.WeakSet[Deferred] = weakref.WeakSet()


class NotLoaded(Pending):
    """What a variable holds after a restart, until it is first used."""

    __slots__ = ("__weakref__", "_deferred", "_name", "_value")

    def __init__(self, name: Name, deferred: Deferred) -> None:
        self._name = name
        self._deferred: Deferred | None = deferred

    def _load(self) -> Any:
        if deferred := self._deferred:
            with loading([self._name]):
                troubles = deferred.load()
            if self._deferred:
                raise DeviceLost(f"{self._name} could not be loaded ({troubles[self._name]})")
        return self._value

    def _describe(self) -> str:
        kind = self._deferred.group.kinds[self._name] if self._deferred else "loaded by now"
        return f"<{self._name} ({kind}), which loads when it is used>"

    @property
    def fetch(self) -> Callable[[], Any]:
        """Gives its data on the host, without starting a runtime: an array, a model's weights."""
        if not (self._deferred and has_data(self)):
            raise AttributeError  # which leaves it to the value
        return functools.partial(self._deferred.fetch, self._name)


def has_data(value: Any) -> bool:
    """Whether it is a placeholder that has a ``fetch`` of its own."""
    deferred = value._deferred if type(value) is NotLoaded else None
    return deferred is not None and value._name in deferred.group.on_host


def holds_runtime(value: Any) -> bool:
    """Whether it is a placeholder whose loading would start one."""
    deferred = value._deferred if type(value) is NotLoaded else None
    return deferred is not None and deferred.group.holds_runtime


class Deferred:
    """One group of an archive in the interpreter that has taken the archive over."""

    _keep: Callable[[Unpacker], object] | None = None

    def __init__(self, group: ValueGroup, namespace: dict[str, Any]) -> None:
        self.group, self._namespace = group, namespace
        #: The placeholders of ``group.shared``.
        self.shared: list[NotLoaded] = []
        self.places = [n for n in group.names if isinstance(n, Place) and n not in group.unbound]
        self._placeholders: weakref.WeakValueDictionary[Name, NotLoaded]
        self._placeholders = weakref.WeakValueDictionary()
        self._has_bound = self._is_busy = False
        _alive.add(self)

    def placeholder(self, name: Name) -> NotLoaded:
        self._placeholders[name] = made = NotLoaded(name, self)
        return made

    def be_trial(self, keep: Callable[[Unpacker], object]) -> None:
        """Use no GPU, and copy no array. ``keep`` gets each unpacker, so that nothing is freed."""
        self._keep = keep
        store = self.group.store
        if type(store) is FileStore and os.fstat(store.descriptor).st_size:  # or it is not tried
            self.group.store = MappedStore(store)

    def wait_for_modules(self) -> None:
        """A library gets a placeholder for a value with a runtime, or its import would start it."""
        if self.group.holds_runtime:
            for place in [place for place in self.places if place.library]:
                self.places.remove(place)
                notebook_settings.put(place, self.placeholder(place))
        if self.places:
            _for_modules.append(self)

    def fetch(self, name: Name) -> Any:
        twins = [] if name in self.group.fetched_alone else self._twins()
        return call_interruptibly(self._unpacker(self.group.on_host[name], twins).load)

    def load(self, call: Callable[..., Any] = call_interruptibly) -> dict[Name, str]:
        """Bind its names, and return what is missing or different, and why.

        ``call`` runs the values' own code. A cancel is raised, and leaves all as it was.
        """
        with _loading.lock:
            import_for(self.group.needs, self.group.uses_own_modules)
            if self._is_busy or self not in _alive:  # the imports have brought it in
                return dict.fromkeys(self._placeholders, "it is needed for its own loading")
            self._is_busy, may_draw = True, self.group.needs and not self.group.is_plain
            try:
                with imports.settings_kept() if may_draw else contextlib.nullcontext():
                    values, troubles = self._values(call)
            finally:
                self._is_busy = False
            self._bind(values)
            return troubles

    def _values(self, call: Callable[..., Any]) -> tuple[dict[Name, Any], dict[Name, str]]:
        group, troubles = self.group, {}
        values, error = self._load(group.names, group.pickled, call)
        apart = values.keys() if self._has_bound else set[Name]()
        for position, name in enumerate(group.names[len(values) :]):
            spare = group.spares.get(name) if position else None
            own, own_error = self._load([name], spare, call) if spare else ({}, error)
            values, apart = values | own, {*apart, *own}
            if own_error:
                troubles[name] = summarize(own_error)
        troubles |= dict.fromkeys(
            apart, "now a separate copy, which shares nothing with other variables"
        )
        wanted = {*self._placeholders, *self.places} if self._has_bound else set(group.names)
        return values, {n: why for n, why in troubles.items() if n in wanted - group.unbound}

    @collector_paused
    def _load(
        self, names: list[Name], pickled: Pickled, call: Callable[..., Any]
    ) -> tuple[dict[Name, Any], Exception | None]:
        """After a failure the later names get no value, as their objects may be half made."""
        values: dict[Name, Any] = {}
        try:
            unpacker = self._unpacker(pickled, self._twins())
            for name in names:
                values[name] = call(unpacker.load)
                if isinstance(name, Place) and not must_wait_for_variables(name):
                    self._put(name, values[name])
        except Exception as error:
            debug("%s did not load: %s", loggable(names[len(values) :]), describe_error(error))
            return values, error.with_traceback(None)
        return values, None

    def _twins(self) -> list[Any]:
        if len(self.shared) < len(self.group.shared):
            raise DeviceLost("an object in it is lost")
        return [each for objects in self.shared for each in loaded(objects)]

    def _unpacker(self, pickled: Pickled, twins: list[Any]) -> Unpacker:
        receiver = Receiver(self._namespace, is_worker=False, avoids_gpus=bool(self._keep))
        unpacker = Unpacker(read_pickled(pickled, self.group.store.read), receiver, twins)
        if self._keep:
            self._keep(unpacker)
        return unpacker

    def _put(self, place: Place, value: Any) -> None:
        if place in self.places:
            notebook_settings.put(place, value)

    def _bind(self, values: dict[Name, Any]) -> None:
        self._has_bound |= bool(values)
        filled = [self._fill(name, values[name]) for name in values]
        self._replace_placeholders(name for name in values if type(name) is str)
        # One that is still held may be under another name. Looking always would be quadratic.
        if any(each and each() is not None for each in filled):
            self._replace_placeholders(list(self._namespace))
        for place in self.places:
            if place in values:
                self._put(place, values[place])
        self.places = []
        if self in _for_modules:
            _for_modules.remove(self)
        if not self._placeholders:
            _alive.discard(self)

    def _fill(self, name: Name, value: Any) -> weakref.ref[NotLoaded] | None:
        if (placeholder := self._placeholders.pop(name, None)) is None:
            return None
        placeholder._value, placeholder._deferred = value, None
        if isinstance(name, Place):
            notebook_settings.put(name, value)
        return weakref.ref(placeholder)

    def _replace_placeholders(self, names: Iterable[str]) -> None:
        for name in names:
            if type(held := self._namespace.get(name)) is NotLoaded and held._deferred is None:
                self._namespace[name] = held._value
                for tell in on_bound:
                    tell(name, held, held._value)


#: Each is told of a variable, its placeholder, and the value that has taken its place.
on_bound: list[Callable[[str, object, object], object]] = []


def is_anything_waiting() -> bool:
    return bool(_alive) or imports.waiting.has_own or imports.waiting.is_behind


def import_for(needs: Iterable[str] = (), uses_own_modules: bool = False) -> None:
    """Import these, with all that must come along, and put their settings in place."""
    waiting, needs = imports.waiting, list(needs)
    with _loading.lock:
        if waiting.is_behind or any(name not in sys.modules for name in needs):
            with shield():  # a library that is stopped halfway stays broken
                call_interruptibly(waiting.catch_up, needs)
        if waiting.has_own and (uses_own_modules or waiting.are_own_due(needs)):
            tell(waiting.install_own())
            import_for()
            tell(waiting.reload_edited())
        for each in list(_for_modules):
            if each in _for_modules and any(place.module in sys.modules for place in each.places):
                _for_modules.remove(each)
                try:
                    tell_troubles(each.load())
                except BaseException:
                    _for_modules.append(each)
                    raise


def load_named(names: Iterable[str], namespace: dict[str, Any]) -> None:
    """Load those that are placeholders. One that fails stays one, and the user is told."""
    wanted = sorted(name for name in names if type(namespace.get(name)) is NotLoaded)
    with loading(wanted):
        tried = set()
        for name in wanted:
            if type(namespace.get(name)) is not NotLoaded:
                continue
            if (deferred := namespace[name]._deferred) and deferred not in tried:
                tried.add(deferred)
                tell_troubles(deferred.load())
            elif not deferred:
                namespace[name] = namespace[name]._value


@contextlib.contextmanager
def loading(names: Iterable[Name]) -> Iterator[None]:
    """Says what the cell is waiting for, if that takes a while."""
    step, shown = current_step(), [str(name) for name in names if type(name) is not Shared]
    text = f"loading {list_names(shown)}, for the first use since Python was restarted."
    timer = None
    if step and shown:
        timer = clock.call_later(_QUIET_SECONDS, functools.partial(step.mention, text))
    try:
        yield
    finally:
        if timer:
            timer.cancel()


def tell(notes: Iterable[str]) -> None:
    for note in notes:
        notebook_settings.on_failure(note)


def tell_troubles(troubles: dict[Name, str]) -> None:
    shown = {name: why for name, why in troubles.items() if type(name) is not Shared}
    tell(f"trouble with loading {name}: {why}" for name, why in shown.items())


def take_unloaded(values: dict[Name, Any]) -> list[ValueGroup]:
    """For another restart: the groups that are not loaded. Their names leave ``values``."""
    bound: dict[Deferred, set[Name]] = {each: set(each.places) for each in _for_modules}
    pending = [(name, each) for name, each in values.items() if type(each) is NotLoaded]
    pending += [(each._name, each) for waiting in bound for each in waiting.shared]
    while pending:
        name, placeholder = pending.pop()
        if (deferred := placeholder._deferred) is None:
            values[name] = placeholder._value
        elif placeholder._name == name:
            values.pop(name, None)
            if deferred not in bound:
                pending += [(each._name, each) for each in deferred.shared]
            bound.setdefault(deferred, set()).add(name)
    return [
        replace(each.group, unbound=frozenset(each.group.names) - names)
        for each, names in bound.items()
    ]


imports.waiting.on_own_import = functools.partial(import_for, uses_own_modules=True)
