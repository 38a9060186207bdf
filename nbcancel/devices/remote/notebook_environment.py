"""The part of a notebook's process state that means something on another machine.

A remote worker keeps its Dask worker's environment and packages. It takes the notebook's working
folder and the user's own folders on ``sys.path`` if they exist there too, and the environment
variables that have been changed since ``connect``. No other variable leaves the notebook.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from nbcancel import variables
from nbcancel.variables import origins


class NotebookEnvironment(NamedTuple):
    folder: str | None
    path: list[str]
    #: None for a variable that has been deleted.
    changed: dict[str, str | None]


class _Applied:
    """What ``follow`` has done to this process, so that it can be undone."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        self.replaced: dict[str, str | None] = {}


_applied = _Applied()


def capture(at_connect: Mapping[str, str]) -> NotebookEnvironment:
    """Read it, in the notebook."""
    folder = None
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    path = [entry for entry in map(str, sys.path) if not origins.is_in_site(entry)]
    now = dict(os.environ)
    changed = {k: now.get(k) for k in {*now, *at_connect} if now.get(k) != at_connect.get(k)}
    return NotebookEnvironment(folder, path, changed)


def follow(wanted: NotebookEnvironment) -> None:
    """Apply it in the worker, before its first job and after each change."""
    variables.keep_own_process_state()
    if wanted.folder:
        with contextlib.suppress(OSError):
            os.chdir(wanted.folder)
    own = [entry for entry in sys.path if entry not in _applied.folders]
    _applied.folders = [e for e in wanted.path if e not in own and os.path.exists(e or ".")]
    sys.path[:] = _applied.folders + own
    importlib.invalidate_caches()
    for name in wanted.changed:
        _applied.replaced.setdefault(name, os.environ.get(name))
    for name, value in {**_applied.replaced, **wanted.changed}.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
