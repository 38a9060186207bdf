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
    """What a remote worker takes on of the notebook's folder, path and environment."""

    folder: str | None
    path: list[str]
    #: None for a variable that has been deleted.
    changed: dict[str, str | None]


#: In a worker: the folders that have been added, and the values that have been replaced.
_to_undo = NotebookEnvironment(None, [], {})


def capture_environment(at_connect: Mapping[str, str]) -> NotebookEnvironment:
    """Read it, in the notebook."""
    folder = None
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    path = [entry for entry in map(str, sys.path) if not origins.is_in_site(entry)]
    now = dict(os.environ)
    changed = {k: now.get(k) for k in {*now, *at_connect} if now.get(k) != at_connect.get(k)}
    return NotebookEnvironment(folder, path, changed)


def follow_environment(wanted: NotebookEnvironment) -> None:
    """Apply it in the worker, before its first job and after each change."""
    variables.process.keep_own()
    if wanted.folder:
        with contextlib.suppress(OSError):
            os.chdir(wanted.folder)
    own = [entry for entry in sys.path if entry not in _to_undo.path]
    _to_undo.path[:] = [e for e in wanted.path if e not in own and os.path.exists(e or ".")]
    sys.path[:] = _to_undo.path + own
    importlib.invalidate_caches()
    for name in wanted.changed:
        _to_undo.changed.setdefault(name, os.environ.get(name))
    for name, value in {**_to_undo.changed, **wanted.changed}.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
