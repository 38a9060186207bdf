"""Somebody else's imports, as finders and importlib's locks show them, and imports put off."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbcancel._util import call_and_log
from nbcancel.cancel import transparent

# importlib sets this on a module's spec for as long as the module runs.
_IS_RUNNING = "_initializing"
_LOCKS: dict[str, Callable[[], object]] = getattr(importlib._bootstrap, "_module_locks", {})


def is_imported(name: str) -> bool:
    """Whether the module is there and whole: another thread may be halfway through it."""
    module = sys.modules.get(name)
    return module is not None and not getattr(getattr(module, "__spec__", None), _IS_RUNNING, False)


def unfinished_imports() -> list[str]:
    """The modules that other threads are halfway through, outermost first."""
    return [name for name in _locked_by_others() if name in sys.modules and not is_imported(name)]


def abandon_unfinished_imports() -> None:
    """Leave them as failed imports are left. In a fork, the next one would wait for ever."""
    for name in unfinished_imports():
        del sys.modules[name]
    for name in _locked_by_others():
        del _LOCKS[name]


def _locked_by_others() -> list[str]:
    owners = {name: getattr(lock(), "owner", None) for name, lock in _LOCKS.copy().items()}
    return [name for name, owner in owners.items() if owner not in (None, threading.get_ident())]


class LateModule:
    """Stands for a module, which is imported when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._name), name)


@transparent
def _ask_later_finders(finder: Any, *question: Any) -> ModuleSpec | None:
    for later in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        if hasattr(later, "find_spec") and (spec := later.find_spec(*question)) is not None:
            return spec
    return None


class ImportObserver:
    """A finder that tells of each module that is found, and of when it starts and stops running.

    It leaves the loader alone. A frame of ours around a module would show in its tracebacks, and
    take the blame for its warnings.
    """

    def __init__(
        self, on_found: Callable[[ModuleSpec], None], on_run: Callable[[ModuleSpec, bool], None]
    ) -> None:
        class Observed(ModuleSpec):
            def __setattr__(spec, name: str, value: Any) -> None:
                object.__setattr__(spec, name, value)
                if name == _IS_RUNNING:
                    if not value:
                        object.__setattr__(spec, "__class__", ModuleSpec)
                    call_and_log(on_run, spec, value)

        self._on_found = on_found
        self._observed = Observed

    @transparent
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec = _ask_later_finders(self, name, path, target)
        if type(spec) is ModuleSpec:
            self._on_found(spec)
            if target is None:  # a reload does not say when it runs
                spec.__class__ = self._observed
        return spec


class ImportWatcher:
    """A finder that is on ``sys.meta_path`` only while it waits for something."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[], None]]] = {}

    def after_import(self, module: str, callback: Callable[[], None]) -> None:
        self._waiting.setdefault(module, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def clear(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        spec = _ask_later_finders(self, name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, name: str) -> None:
        for callback in self._waiting.pop(name, ()):
            callback()


class _NotifyingLoader:
    """Stands in for the real loader until the module starts to run, and leaves no trace."""

    def __init__(self, spec: ModuleSpec, notify: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @transparent
    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._notify(self._spec.name)
