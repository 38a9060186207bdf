"""Modules travel by name. This file finds their submodules, and follows their reloading."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import site
import sys
import sysconfig
import time
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import cloudpickle

from ..core.errors import summarize

#: When each module was last seen to have been reloaded, and whether edits count as reloads.
Reloads = tuple[tuple[tuple[str, float], ...], bool]


def goes_by_value(module: ModuleType) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return any(f"{module.__name__}.".startswith(f"{name}.") for name in registered)


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders.append(os.path.dirname(os.path.dirname(__file__)))
    return tuple(os.path.join(folder, "") for folder in folders)


def is_users(module: object) -> bool:
    """Whether it is the user's own source file, which may be edited."""
    # Any attribute lookup would wake a lazy module.
    is_module = issubclass(type(module), ModuleType)
    path = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return (
        isinstance(path, str)
        and path.endswith(".py")
        and not path.startswith(_installed_folders())
        and "site-packages" not in path
    )


def submodules(modules: Iterable[ModuleType], attributes: set[str]) -> list[str]:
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
    """One that is really needed fails again where it is used."""
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception):
                importlib.import_module(name)


class _UserModules:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._count = 0
        self._found: dict[str, ModuleType] = {}

    def __call__(self) -> dict[str, ModuleType]:
        if len(sys.modules) != self._count:
            loaded = sys.modules.copy()
            new = loaded.keys() - self._seen - {"__main__", "__mp_main__"}
            self._found = self._found | {
                name: loaded[name] for name in new if is_users(loaded[name])
            }
            self._seen, self._count = set(loaded), len(loaded)
        return self._found


_user_modules = _UserModules()
_specs: dict[str, object] = {}
_reloaded_at: dict[str, float] = {}


def capture_reloads() -> Reloads:
    """In the notebook. A reload gives a module a new ``__spec__``."""
    for name in _user_modules():
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if _specs.setdefault(name, spec) is not spec:
            _specs[name], _reloaded_at[name] = spec, time.time()
    return tuple(_reloaded_at.items()), _autoreload_is_on()


def _autoreload_is_on() -> bool:
    """It may patch a module without reloading it, so there the files are what counts."""
    if "IPython.extensions.autoreload" not in sys.modules:
        return False
    shell = sys.modules["IPython"].get_ipython()
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    return bool(getattr(getattr(magics, "_reloader", None), "enabled", magics))


#: For each module in a worker: a time before it was loaded, and its file's time if known.
_loaded: dict[str, tuple[float, float | None]] = {}
_previous_job = time.time()


def follow_reloads(reloads: Reloads) -> None:
    """In a worker, before each job."""
    global _previous_job
    reloaded_at, follows_edits = dict(reloads[0]), reloads[1]
    now = time.time()
    for name, module in _user_modules().items():
        since, known_edit = _loaded.setdefault(name, (_previous_job, None))
        is_stale = reloaded_at.get(name, 0) > since
        if follows_edits:
            with contextlib.suppress(OSError):
                edit = os.stat(module.__file__ or "").st_mtime
                # File times come from a coarser clock.
                is_stale |= edit > since - 0.02 if known_edit is None else edit != known_edit
                _loaded[name] = (since, known_edit := edit)
        if is_stale and name in sys.modules:
            _loaded[name] = (max(now, reloaded_at.get(name, 0)), known_edit)
            _reload(sys.modules[name], update_old_objects=follows_edits)
    _previous_job = now


_old_objects: dict[Any, Any] = {}


def _reload(module: ModuleType, *, update_old_objects: bool) -> None:
    try:
        if update_old_objects:
            from IPython.extensions.autoreload import superreload

            superreload(module, importlib.reload, _old_objects)
        else:
            importlib.reload(module)
    except Exception as error:
        problem = f"cannot reload {module.__name__} in the worker ({summarize(error)})"
        warnings.warn(f"nbcancel: {problem}", RuntimeWarning, stacklevel=1)
