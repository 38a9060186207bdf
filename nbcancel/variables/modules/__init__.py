"""What code uses, and modules: installed ones travel by name, the user's with code and state."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

import cloudpickle

from nbcancel._util import suppress_and_log


def module_goes_by_value(module: ModuleType) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return any(f"{module.__name__}.".startswith(f"{name}.") for name in registered)


def reachable_submodules(modules: Iterable[ModuleType], attributes: set[str]) -> list[str]:
    """Those that ``package.attribute`` can reach only because somebody has imported them."""
    found: list[str] = []
    pending = [module.__name__ for module in modules if "__path__" in vars(module)]
    while pending:
        package = pending.pop()
        inner = [name for part in attributes if (name := f"{package}.{part}") in sys.modules]
        found += inner
        pending += inner
    return found


def import_quietly(names: Iterable[str]) -> None:
    """Import them, ignoring failures: one that is really needed fails again where it is used."""
    for name in names:
        if name not in sys.modules:
            with suppress_and_log():
                importlib.import_module(name)
