"""Watches imports and cells, to know what in this process's modules belongs to the notebook.

At an import it only takes notes. The work of finding settings is done when they are asked for.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import ModuleSpec
from typing import Any

from nbcancel.adapters.imports import ImportObserver
from nbcancel.variables.modules import origins, scanning, versions
from nbcancel.variables.modules.loaded import note_source, user_modules
from nbcancel.variables.modules.scanning import Scan
from nbcancel.variables.settings.libraries import LIBRARIES, logs, scientific
from nbcancel.variables.settings.libraries.library import Reach
from nbcancel.variables.settings.store import Place, Reading, notebook_settings, show

from . import assigned
from .verdicts import Verdict
from .watching import ValueWatcher

# What these keep is about the process and its connections.
_INFRASTRUCTURE = {"nbcancel", "IPython", "ipykernel", "ipywidgets", "traitlets", "zmq", "tornado"}


class _Imports(threading.local):
    """The imports of libraries that are under way on one thread."""

    def __init__(self) -> None:
        self.packages: list[str] = []
        self.finished: dict[str, set[str]] = {}
        self.handlers: set[Any] = set()
        self.before: Reading | None = None


class Tracker:
    """Finds the settings of this process. It sees imports from ``start`` to ``stop``."""

    def __init__(self) -> None:
        self.versions = versions.Versions()
        #: The packages that the notebook had imported when its settings were taken. Importing one
        #: here changes no setting, as it would not have there.
        self.imported_already: Collection[str] = ()
        #: Told of the modules that have just been imported, once their settings are in place.
        self.on_import: Callable[[set[str]], object] | None = None
        #: What differs in another process though it is set here, with the old and the new value.
        self.not_kept: dict[str, str] = {}
        #: The value that each noticed attribute had after its import.
        self.defaults: dict[Place, Any] = {}
        known = {library.module for library in LIBRARIES.values()}
        self._watcher = ValueWatcher(known | _INFRASTRUCTURE)
        self._observer = ImportObserver(self._on_found, self._on_run)
        self._imports = _Imports()
        self._unobserved: dict[str, list[str]] = {}
        self._to_python: Callable[[str], str] | None = None
        self._unread: list[str] = []
        self._cells = Scan()

    @property
    def is_on(self) -> bool:
        return user_modules.is_on

    def start(
        self, cells: Iterable[str] = (), to_python: Callable[[str], str] | None = None
    ) -> None:
        """``cells`` have run already, and ``to_python`` rewrites a cell's magics."""
        user_modules.is_on, self._to_python = True, to_python
        self._unread += cells
        for name, module in sys.modules.copy().items():
            file = None if name in self.versions else origins.file_of(module)
            if file and self._is_package(name, file):
                self.versions.note(name, file)
                self._unobserved.setdefault(origins.package_of(name), []).append(name)
        user_modules.all()
        logs.guess_those_made_by_libraries()
        self._catch_up(self._packages_in_use())
        sys.meta_path.insert(0, self._observer)

    def stop(self) -> None:
        user_modules.is_on, notebook_settings.waiting = False, Reading()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._observer)

    def note_cell(self, source: str) -> None:
        self._unread.append(source)

    def cells_scan(self) -> Scan:
        """What all the cells so far import and assign."""
        while self._unread:
            self.add_scan(scanning.scan(self._unread.pop(0), self._to_python))
        return self._cells

    def add_scan(self, scan: Scan) -> None:
        self._cells.imports |= scan.imports
        self._cells.modules |= scan.modules
        self._cells.assigned |= scan.assigned
        unreadable = {path[-1] for _, path in scientific.UNREADABLE}
        self._cells.called |= {path for path in scan.called if path[-1] in unreadable}

    def find_settings(
        self, namespace: dict[str, Any], packages: Iterable[str] | None = None
    ) -> None:
        """Follow what code has assigned, and what has changed in ``packages`` or in any in use."""
        scopes = [(each.scan, vars(each.module)) for each in user_modules.all()]
        for scan, scope in ((self.cells_scan(), namespace), *scopes):
            assigned.note_references(scan)
            for target in assigned.targets(scan, scope):
                notebook_settings.follow(*target)
        for chain in self._cells.called:
            where = assigned.locate(chain, self._cells, namespace)
            if where and (why := scientific.UNREADABLE.get((where.module, where.path))):
                self.not_kept[str(Place(where.module, "", where.path))] = why
        self._notice(self._packages_in_use() if packages is None else packages)

    def _notice(self, modules: Iterable[str]) -> None:
        packages, followed = set(map(origins.package_of, modules)), notebook_settings.followed
        self._catch_up(packages)
        for where, old, new, verdict in self._watcher.changes(packages):
            place = Place(where.module, "", where.path)
            if verdict is Verdict.SETTING:
                notebook_settings.follow(*where)
                self.defaults.setdefault(place, old)
            elif verdict is Verdict.UNCLEAR and where.path not in followed.get(where.module, ()):
                self.not_kept[str(place)] = f"was {show(new)}, now {show(old)}"

    def _packages_in_use(self) -> set[str]:
        scans = [self.cells_scan(), *(each.scan for each in user_modules.all())]
        names = {*notebook_settings.followed, *(name for scan in scans for name in scan.modules)}
        return set(map(origins.package_of, names))

    def _catch_up(self, packages: set[str]) -> None:
        for package in packages & self._unobserved.keys():
            for name in self._unobserved.pop(package):
                self._watcher.remember(name, is_late=True)

    def _is_package(self, name: str, file: str) -> bool:
        package = origins.package_of(name)
        is_other = package in sys.stdlib_module_names or package in ("nbcancel", "__main__")
        return not is_other and origins.is_installed(name, file)

    def _on_found(self, spec: ModuleSpec) -> None:
        if spec.has_location and origins.is_users_file(spec.name, spec.origin):
            note_source(spec)

    def _on_run(self, spec: ModuleSpec, is_starting: bool) -> None:
        if spec.has_location and origins.is_users_file(spec.name, spec.origin):
            if not is_starting:
                user_modules.get(spec.name)
        elif is_starting:
            self._begin_import(spec.name)
        else:
            self._end_import(spec)

    def _begin_import(self, name: str) -> None:
        imports = self._imports
        if not imports.packages:
            imports.handlers = logs.handlers()
            is_repeat = name in self.imported_already and name not in sys.stdlib_module_names
            imports.before = notebook_settings.read(Reach.RESTART) if is_repeat else None
        if (package := origins.package_of(name)) not in imports.packages and package != name:
            self._notice({package} - self._unobserved.keys())  # up to here, not the import's doing
        imports.packages.append(package)

    def _end_import(self, spec: ModuleSpec) -> None:
        imports = self._imports
        package = imports.packages.pop()
        imports.finished.setdefault(package, set()).add(spec.name)
        if package not in imports.packages:
            self._watcher.forget_changes(package)
            names = imports.finished.pop(package) & sys.modules.keys()
            for name in sorted(names, key=lambda name: name.count(".")):
                if (file := origins.file_of(sys.modules[name])) and self._is_package(name, file):
                    self.versions.note(name, file)
                    self._watcher.remember(name)
            if names:
                notebook_settings.catch_up(names)
                if self.on_import:
                    self.on_import(names)
        if not imports.packages:
            logs.made_by_libraries.update(logs.handlers() - imports.handlers)
            if before := imports.before:
                imports.before = None
                notebook_settings.write(before.table)


tracker = Tracker()
