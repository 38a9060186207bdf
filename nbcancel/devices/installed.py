"""Tells installed packages, which may be imported ahead of time, from the user's own modules."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig

# Importing these does something that the user would see, or that belongs to one process.
_NEVER = {"__main__", "__mp_main__", "antigravity", "this", "readline", "rlcompleter"}


@functools.cache
def folders() -> tuple[str, ...]:
    found = [*site.getsitepackages(), site.getusersitepackages()]
    found += [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
    return tuple(dict.fromkeys(os.path.join(folder, "") for folder in found))


def last_changes() -> list[int]:
    """Differs after a package has been installed, upgraded or removed."""
    return [os.stat(folder).st_mtime_ns for folder in folders() if os.path.isdir(folder)]


@functools.lru_cache(maxsize=1 << 16)
def is_installed(path: str) -> bool:
    return os.path.join(path, "").startswith(folders())


def modules() -> tuple[list[str], list[str]]:
    """The names of the imported modules that are installed, and of those that are not."""
    installed: list[str] = []
    own: list[str] = []
    for name, module in sys.modules.copy().items():
        try:  # attribute access would make a lazy module load itself
            path = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        parts = name.split(".")
        wanted = parts[0] not in _NEVER and parts[-1] != "__main__"
        if wanted and isinstance(path, str) and os.sep in path:
            (installed if parts[0] == "nbcancel" or is_installed(path) else own).append(name)
    return installed, own
