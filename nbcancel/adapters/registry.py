"""Turns adapters on, once a session is open and the user has imported their library."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nbcancel._util import Patches
from nbcancel.cancel import (
    CancellationManager,
    OnCancel,
    child_work,
    context,
    hooks,
    summarize,
    unowned,
)

from .imports import ImportWatcher
from .ownership import exemption

ENTRY_POINT_GROUP = "nbcancel.adapters"

# Library to "module:Class" in this package. The module is imported only after the library.
_BUILT_IN: list[tuple[str, str]] = [
    ("threading", "stdlib.thread_starts:ThreadAdapter"),
    ("asyncio", "stdlib.asyncio_tasks:AsyncioAdapter"),
    ("os", "processes.process_starts:ProcessAdapter"),
    ("multiprocessing.process", "processes.process_starts:MultiprocessingAdapter"),
    ("multiprocessing.popen_fork", "processes.process_starts:ForkedProcessAdapter"),
    ("multiprocessing.pool", "stdlib.multiprocessing_pools:PoolAdapter"),
    ("concurrent.futures.thread", "stdlib.thread_pools:ThreadPoolAdapter"),
    ("concurrent.futures.process", "stdlib.process_pools:ProcessPoolAdapter"),
    ("loky.process_executor", "stdlib.process_pools:LokyAdapter"),
    ("joblib.parallel", "engines.joblib:JoblibAdapter"),
    ("IPython", "ipython:ShellEscapeAdapter"),
    ("tensorflow", "tensorflow:TensorFlowAdapter"),
    ("sqlite3", "databases.sqlite:SqliteAdapter"),
    ("duckdb", "databases.duckdb:DuckDBAdapter"),
    ("psycopg", "databases.psycopg:PsycopgAdapter"),
    ("sqlalchemy", "databases.sqlalchemy:SQLAlchemyAdapter"),
    ("distributed", "engines.dask:DaskAdapter"),
    ("tqdm", "tqdm:TqdmAdapter"),
]


class Adapter:
    """Carries a cancel into one library. Subclass it and pass it to ``register_adapter``."""

    __module__ = "nbcancel"

    #: The adapter is installed once this module has been imported by somebody else.
    module: str

    def install(self) -> None:
        """Hook the library. If this raises, the user is warned and ``uninstall`` is called."""
        raise NotImplementedError(f"{type(self).__name__} must define install()")

    def uninstall(self) -> None:
        """Remove the hooks that were not made with ``patch``."""

    def patch(self, target: object, name: str, replacement: Any) -> None:
        """Replace an existing attribute until the adapter is uninstalled."""
        vars(self).setdefault("_nbcancel_patches", Patches()).replace(target, name, replacement)

    @staticmethod
    def owner() -> CancellationManager | None:
        """The manager that work started now should follow, or None outside all steps.

        Unlike ``context()``, it is not cancelled inside a shield, nor for clean-up code.
        """
        return None if exemption() else context.owner()

    @staticmethod
    def on_cancel(fn: Callable[[], object]) -> None:
        """Have ``fn()`` called if the current step is cancelled, before that step ends.

        It is for work that goes on after the call that started it. ``fn`` is forgotten when the
        step ends uncancelled, and outside all steps.
        """
        if not callable(fn):
            raise TypeError(f"on_cancel needs a callable, but got {fn!r}: pass f, not f()")
        if not exemption() and (owner := child_work.current()):
            owner.add(OnCancel(fn))

    @staticmethod
    def unowned() -> AbstractContextManager[None]:
        """A block whose new threads, tasks and processes belong to no step."""
        return unowned(sheltered=True)


_lock = threading.RLock()
_users = 0
_registered: list[Adapter] = []
_installed: list[Adapter] = []
_watcher = ImportWatcher()
_warned: set[str] = set()


def register_adapter(adapter: Adapter | type[Adapter]) -> Adapter | type[Adapter]:
    """Add an adapter, for all sessions of this process. It also works as a class decorator."""
    instance = _instantiate(adapter)
    with _lock:
        _registered.append(instance)
        active = _users > 0
    if active:
        _install_after_import(instance.module, instance)
    return adapter


def acquire() -> None:
    """Turn the adapters on until the matching ``release``."""
    global _users
    with _lock:
        _users += 1
        if _users > 1:
            return
        adapters = [*_registered, *_from_entry_points()]
    for module, where in _BUILT_IN:
        _install_after_import(module, where)
    for adapter in adapters:
        _install_after_import(adapter.module, adapter)


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if _users:
            return
        _watcher.clear()
        while _installed:
            _uninstall(_installed.pop())


hooks.acquire, hooks.release, hooks.are_on = acquire, release, lambda: _users > 0


def _instantiate(adapter: object) -> Adapter:
    instance = adapter() if isinstance(adapter, type) and issubclass(adapter, Adapter) else adapter
    if not isinstance(instance, Adapter):
        raise TypeError(f"an adapter must be an nbcancel.Adapter, but got {adapter!r}")
    if not isinstance(getattr(instance, "module", None), str):
        raise TypeError(f"{type(instance).__name__}.module must name the library that it adapts")
    return instance


@functools.lru_cache(1)
def _entry_points(path: tuple[str, ...]) -> list[Any]:
    """Cached, as this reads every installed package's metadata."""
    from importlib.metadata import entry_points

    return list(entry_points(group=ENTRY_POINT_GROUP))


def _from_entry_points() -> list[Adapter]:
    adapters = []
    for entry in _entry_points(tuple(sys.path)):
        try:
            adapters.append(_instantiate(entry.load()))
        except Exception as error:
            _warn_once(entry.name, f"cannot load the adapter {entry.name!r} ({summarize(error)})")
    return adapters


def _install_after_import(module: str, adapter: Adapter | str) -> None:
    if module in sys.modules:
        _install(module, adapter)
    else:
        _watcher.after_import(module, lambda: _install(module, adapter))


def _install(module: str, source: Adapter | str) -> None:
    adapter = None
    try:
        if isinstance(source, str):
            path, name = source.split(":")
            adapter = getattr(importlib.import_module(f".{path}", __package__), name)()
        else:
            adapter = source
        adapter.install()
    except Exception as error:
        if adapter is not None:
            _uninstall(adapter)
        _warn_once(module, f"Stop cannot reach into {module} ({summarize(error)})")
        return
    with _lock:
        if _users:
            _installed.append(adapter)
        else:
            _uninstall(adapter)


def _uninstall(adapter: Adapter) -> None:
    try:
        adapter.uninstall()
    except Exception as error:
        name = type(adapter).__name__
        _warn_once(name, f"cannot remove the hooks of {name} ({summarize(error)})")
    if patches := vars(adapter).pop("_nbcancel_patches", None):
        patches.undo()


def _warn_once(key: str, problem: str) -> None:
    if key not in _warned:
        _warned.add(key)
        warnings.warn(f"nbcancel: {problem}. The rest still works.", RuntimeWarning, stacklevel=2)
