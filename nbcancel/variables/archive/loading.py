"""Makes this interpreter the notebook that an archive holds."""

from __future__ import annotations

import contextlib
import functools
import linecache
import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any

from nbcancel._util import debug, describe_error
from nbcancel.cancel import call_interruptibly, scope_here, summarize, timeout
from nbcancel.variables.modules import import_quietly
from nbcancel.variables.modules.origins import is_library, package_of
from nbcancel.variables.pickling import time_limits
from nbcancel.variables.pickling.packing import Pickled, Unpacker, collector_paused
from nbcancel.variables.pickling.reducers.sides import Receiver
from nbcancel.variables.settings.detection.tracking import tracker
from nbcancel.variables.settings.store import Name, Place, loggable, notebook_settings
from nbcancel.variables.state.selection import install_modules, must_wait_for_variables

from .contents import Header, NotLoaded, Unnamed, ValueGroup

# Nobody may be there to press Stop.
_LOAD_SECONDS = 90.0


class Loader:
    """Loads an archive from where the file stands. A cancel of the current scope hurries it."""

    def __init__(self, file: IO[bytes], namespace: dict[str, Any]) -> None:
        self._file, self._namespace = file, namespace
        self.header: Header = pickle.load(file)
        #: What is missing or different, and why.
        self.troubles: dict[str, str] = {}
        self.notes: list[str] = []
        self._held_back: dict[Place, Any] = {}
        #: Given each unpacker that is about to be used.
        self.on_unpacker: Callable[[Unpacker], object] = lambda unpacker: None

    def groups(self) -> Iterator[ValueGroup]:
        while group := pickle.load(self._file):
            yield group

    @contextlib.contextmanager
    def with_state(self) -> Iterator[None]:
        """Load the groups inside this. Settings hold from its start, and are renewed at its end."""
        header = self.header
        report, notebook_settings.on_failure = notebook_settings.on_failure, self.notes.append
        try:
            linecache.cache.update(header.sources)
            header.process.restore()
            tracker.imported_already = header.state.packages
            notebook_settings.write(header.state.table)
            try:
                self.notes += install_modules(header.state) or ()
            except BaseException as error:
                self.troubles["some of your modules"] = f"not imported: {summarize(error)}"
                time_limits.hurry()
            header.process.restore()
            notebook_settings.write(header.state.table)
            for place, value in header.atoms.items():
                notebook_settings.put(place, value)
            yield
            import_quietly(name for name in header.submodules if is_library(package_of(name)))
            notebook_settings.write(header.state.table)  # loading may have drawn random numbers
            for place, value in self._held_back.items():
                notebook_settings.put(place, value)
        finally:
            notebook_settings.on_failure, self.notes[:] = report, dict.fromkeys(self.notes)

    def load(self, group: ValueGroup) -> None:
        """Bind its names. If that is stopped, bind handles that can do it later."""
        scope = scope_here()
        if not (scope and scope.manager.is_forced):
            import_quietly(group.needs)  # a library that is stopped halfway stays broken
        if scope and scope.is_cancelled:
            time_limits.hurry()
        pickled = group.pickled
        unloaded, error = self._load(group.names, pickled, group.is_plain)
        # One for the whole group, so that its values still share what they shared.
        later = functools.cache(functools.partial(_load_all, group.names, pickled, self._namespace))
        for name in unloaded:
            spare = group.spares.get(name) if name != unloaded[0] else None
            failed, own_error = self._load([name], spare, False) if spare else ([name], error)
            if not failed:
                self.troubles[str(name)] = "now a copy that shares nothing"
            elif isinstance(own_error, time_limits.Stopped) and type(name) is str:
                self._namespace[name] = NotLoaded(name, later)
                self.troubles[name] = f"loading it was stopped; {name} = {name}.fetch() loads it"
            else:
                self.troubles[str(name)] = f"lost: {summarize(own_error or Exception())}"

    @collector_paused
    def _load(
        self, names: list[Name], pickled: Pickled, is_plain: bool
    ) -> tuple[list[Name], BaseException | None]:
        """After a failure the later names stay unbound, as their objects may be half made."""
        remaining, scope = list(names), scope_here()
        is_hurried = is_plain or (scope and scope.is_cancelled)
        try:
            with contextlib.nullcontext() if is_hurried else timeout(_LOAD_SECONDS):
                unpacker = Unpacker(pickled, Receiver(self._namespace, is_worker=False))
                self.on_unpacker(unpacker)
                while remaining:
                    value = unpacker.load() if is_plain else time_limits.call(unpacker.load)
                    if isinstance(name := remaining.pop(0), Unnamed):
                        continue
                    if not isinstance(name, Place):
                        self._namespace[name] = value
                    elif must_wait_for_variables(name):
                        self._held_back[name] = value
                    else:
                        notebook_settings.put(name, value)
        except BaseException as error:
            debug("%s did not load: %s", loggable(remaining), describe_error(error))
            was_stopped = isinstance(error, KeyboardInterrupt | TimeoutError)
            return remaining, time_limits.Stopped("it was stopped") if was_stopped else error
        return [], None


def _load_all(names: list[Name], pickled: Pickled, namespace: dict[str, Any]) -> dict[Name, Any]:
    unpacker = Unpacker(pickled, Receiver(namespace, is_worker=False))
    return {name: call_interruptibly(unpacker.load) for name in names}
