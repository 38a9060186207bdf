"""The line of ``%devices`` that says what this platform and this front end can do."""

from __future__ import annotations

import contextlib
import os
import sys

from nbcancel.recovery.link import Link
from nbcancel.steps import front_end

from .notebook import Notebook

_SYSTEMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
# gVisor reports the same made-up build of Linux everywhere.
_GVISORS_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"


def describe(notebook: Notebook) -> str:
    coordinator = notebook.coordinator
    is_supervised = bool(coordinator and coordinator.is_supervised)
    has_snapshots = is_supervised and notebook.settings.snapshot != "off"
    if has_snapshots:
        force = "a plain cell can always be forced to stop"
    elif coordinator:
        force = "a plain cell can be forced to stop, unless it blocks all of Python (holds the GIL)"
    else:
        force = f"a plain cell cannot be forced to stop with {notebook.why_no_recovery}"
    if not has_snapshots:
        crash = "a crash keeps your variables only under %%step"
    elif Link.current and Link.current.is_first_pid:
        crash = "most crashes keep your variables, but a killed kernel does not"
    else:
        crash = "a crash keeps your variables"
    parts = [force, crash, "a full reset works" if coordinator else "there is no full reset"]
    if front_end.is_vs_code:
        what = "native code" if coordinator else "native code under %%step"
        parts.append(f"{what} is forced {front_end.force_after:g} s after Stop")
    return f"{_platform()}, {_front_end(notebook)}: {'; '.join(parts)}."


def _platform() -> str:
    with contextlib.suppress(AttributeError):
        if os.uname().version == _GVISORS_BUILD or "gvisor" in os.uname().release:
            return "Linux in a sandbox"
    return _SYSTEMS.get(sys.platform, sys.platform)


def _front_end(notebook: Notebook) -> str:
    if front_end.is_vs_code:
        return "VS Code"
    if not hasattr(notebook.shell, "kernel"):
        return "a terminal"
    hosts = {"google.colab": "Colab", "spyder_kernels": "Spyder"}
    shell = type(notebook.shell).__module__
    return next((name for package, name in hosts.items() if shell.startswith(package)), "Jupyter")
