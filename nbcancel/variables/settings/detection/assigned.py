"""Finds the attributes of libraries' modules and classes that the user's code assigns."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbcancel._util import debug, describe_error
from nbcancel.variables.modules import origins, paths
from nbcancel.variables.modules.paths import ABSENT, Path, Reference
from nbcancel.variables.modules.scanning import ANY, Scan

# These belong to a process, or travel with the working folder.
_NOT_SETTINGS = {
    "os": {"environ", "environb"},
    "sys": {"path", "modules", "meta_path", "stdin", "stdout", "stderr", "displayhook"},
}
_COPIED_FREELY = (type(None), bool, int, float, complex, str, bytes, tuple, frozenset, list, set)


def targets(scan: Scan, scope: dict[str, Any]) -> Iterator[Reference]:
    """What the scanned code assigns in libraries, if ``scope`` is its globals."""
    for chain in list(scan.assigned):
        if (owner := locate(chain[:-1], scan, scope)) is None:
            continue
        names = [chain[-1]]
        if chain[-1] == ANY:
            held = getattr(paths.get(sys.modules[owner.module], owner.path), "__dict__", {})
            names = [
                name for name, value in dict(held).items() if origins.was_written_by_user(value)
            ]
        for name in names:
            path = (*owner.path, name)
            if path[0] not in _NOT_SETTINGS.get(owner.module, ()):
                yield Reference(owner.module, path)


def locate(chain: Path, scan: Scan, scope: dict[str, Any]) -> Reference | None:
    """Where in a library the object is that a variable and the steps after it lead to."""
    imported = _imported(chain[0], scan)
    value = scope.get(chain[0], ABSENT)
    if value is ABSENT and imported:  # the import is inside a function
        value = paths.get(sys.modules[imported.module], imported.path)
    found = _home_of(value) or (imported if imported and imported.leads_to(value) else None)
    for step in chain[1:]:
        if found is None and not issubclass(type(value), ModuleType):
            return None
        try:
            value = paths.get(value, (step,))
        except Exception as error:  # a property that has no value yet
            debug("ignored %s", describe_error(error))
            return None
        found = _home_of(value) or (found and Reference(found.module, (*found.path, step)))
    is_library = found and origins.is_library(found.module)
    is_ours = found and origins.package_of(found.module) == "nbcancel"
    return found if is_library and not is_ours else None


def note_references(scan: Scan) -> None:
    """An object that was imported from a library stays that library's own."""
    for name in list(scan.imports):
        if (found := _imported(name, scan)) and found.path and origins.is_library(found.module):
            value = origins.globals_of(sys.modules[found.module]).get(found.path[0])
            is_named = callable(value) and hasattr(value, "__name__")
            if not is_named and not issubclass(type(value), (*_COPIED_FREELY, ModuleType)):
                paths.references[id(value)] = found


def _imported(name: str, scan: Scan) -> Reference | None:
    module, inside = scan.imports.get(name, ("", None))
    return Reference(module, (inside,) if inside else ()) if module in sys.modules else None


def _home_of(value: Any) -> Reference | None:
    if issubclass(type(value), ModuleType):
        name = origins.globals_of(value).get("__name__")
        return Reference(name, ()) if name and sys.modules.get(name) is value else None
    if issubclass(type(value), type):
        home = Reference(value.__module__, (*value.__qualname__.split("."),))
        return home if home.leads_to(value) else None
    return paths.reference_to(value)
