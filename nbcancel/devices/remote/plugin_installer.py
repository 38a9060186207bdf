"""Installs the plugins: the first code that runs on a scheduler or a Dask worker.

It travels as source and not as bytecode, so that it runs under any Python and without nbcancel, and
can say what is wrong with either.
"""

from __future__ import annotations

import importlib
import pickle
import sys
import types
from typing import Any

_FIND = "(lambda space: exec(source, space) or space[name])({'__name__': 'nbcancel_installer'})"


class _Function:
    """Unpickles as the function ``name`` of ``source``."""

    def __init__(self, source: str, name: str) -> None:
        self._where = {"source": source, "name": name}

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_FIND, self._where)


def request(operation: str, source: str, name: str, **arguments: object) -> dict[str, Any]:
    """The message that ``Client.run`` or ``Client.run_on_scheduler`` would send."""
    function = pickle.dumps(_Function(source, name), 4)
    return {"op": operation, "function": function, "kwargs": pickle.dumps(arguments, 4)}


def install_in_scheduler(dask_scheduler: Any, package: str, sources: dict[str, str]) -> None:
    """Load ``sources`` as ``package``. It is named after them, so that versions get along."""
    if package in dask_scheduler.plugins:
        return
    sys.modules[package] = types.ModuleType(package)
    for name, source in sources.items():
        module = sys.modules[f"{package}.{name}"] = types.ModuleType(f"{package}.{name}")
        module.__package__ = package
        exec(compile(source, f"<nbcancel {name}>", "exec"), vars(module))
    sys.modules[f"{package}.scheduler_plugin"].LeasePlugin(dask_scheduler, package)


async def install_in_worker(dask_worker: Any, version: str, python: str) -> str:
    """Returns what keeps this Dask worker from running steps, if anything does."""
    here = "{}.{}".format(*sys.version_info)
    if here != python:
        return f"runs Python {here}, but this notebook runs Python {python}; they must be the same"
    try:
        importlib.invalidate_caches()
        found = getattr(importlib.import_module("nbcancel"), "__version__", None)
        if found is None:  # a folder of that name, and no package
            del sys.modules["nbcancel"]
            raise ModuleNotFoundError(name="nbcancel")
        if found != version:
            return f"has nbcancel {found}, but this notebook has {version}; they must be the same"
        plugin = importlib.import_module("nbcancel.devices.remote.dask_worker").ContextPlugin
    except ImportError as error:
        if error.name == "nbcancel":
            return f"does not have nbcancel; install nbcancel=={version} there"
        return f"cannot import nbcancel: {error}"
    if plugin.name not in dask_worker.plugins:
        await dask_worker.plugin_add(plugin(), name=plugin.name, catch_errors=False)
    return ""
