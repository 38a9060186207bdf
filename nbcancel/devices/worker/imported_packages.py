"""Finds the installed packages that a worker has imported, to import them ahead of time."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import NamedTuple

from nbcancel.variables import origins, process

# Importing these does something that the user would see, or that belongs to one process.
_NEVER = {"__main__", "__mp_main__", "antigravity", "this", "readline", "rlcompleter"}


def search_path() -> list[str]:
    """``sys.path``, as it reads from any working folder."""
    with contextlib.suppress(OSError):
        return [os.path.abspath(entry) for entry in sys.path]
    return list(sys.path)


def last_changes() -> list[int]:
    """Differs after a package has been installed, upgraded or removed."""
    return [os.stat(each).st_mtime_ns for each in origins.site_folders() if os.path.isdir(each)]


def elsewhere(path: list[str], names: set[str]) -> set[tuple[str, int]]:
    """What the user's folders have under these top-level names. It differs once an import would."""
    found = set()
    for folder in path:
        with contextlib.suppress(OSError):
            entries = () if origins.is_in_site(folder) else os.scandir(folder)
            found |= {(e.path, e.inode()) for e in entries if origins.package_of(e.name) in names}
    return found


class ImportReport(NamedTuple):
    """What a worker has imported, and under which conditions."""

    names: list[str]
    environment: dict[str, str]
    path: list[str]
    #: False on another machine, where its path is not that of the process that started it.
    has_callers_path: bool

    @classmethod
    def here(cls) -> ImportReport:
        return cls(modules()[0], dict(os.environ), search_path(), process.follows_caller())


def modules() -> tuple[list[str], list[str]]:
    """The names of the imported modules that are installed, and of those that are not."""
    installed: list[str] = []
    own: list[str] = []
    for name, module in sys.modules.copy().items():
        path = origins.file_of(module)
        parts = name.split(".")
        wanted = parts[0] not in _NEVER and parts[-1] != "__main__"
        if wanted and path:
            (installed if origins.is_installed(name, path) else own).append(name)
    return installed, own
