"""Starts a fresh interpreter in one of nbcancel's roles. It never imports the user's script."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from nbcancel._util import hash_seed
from nbcancel.cancel import unowned

# nbcancel is loaded from where this copy is, without putting that folder on sys.path.
_BOOT = """\
import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN)
from importlib import machinery, util
spec = machinery.PathFinder.find_spec("nbcancel", [sys.argv[1]])
sys.modules["nbcancel"] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["nbcancel"])
from nbcancel.devices.spawn.bootstrap import main; main()
"""
SOCKETS = 3  # how many of a worker's ends are sockets; pipes follow


def start_interpreter(
    role: str,
    descriptors: Sequence[int],
    environment: Mapping[str, str],
    *,
    detach: bool = True,
    log: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Run ``main(*descriptors)`` of the module ``role`` of ``devices``; -1 is none."""
    options: dict[str, Any]
    if sys.platform == "win32":
        import msvcrt

        pipes = map(msvcrt.get_osfhandle, descriptors[SOCKETS:])
        descriptors = [*descriptors[:SOCKETS], *pipes]
        handles = [handle for handle in descriptors if handle >= 0]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        options = {"pass_fds": [fd for fd in descriptors if fd >= 0], "start_new_session": detach}
    folder = str(Path(__file__).parents[3])
    flags = ["-P", "-u", *["-O"] * sys.flags.optimize, *["-s"] * sys.flags.no_user_site]
    command = [sys.executable, *flags, "-c", _BOOT, folder, role, *map(str, descriptors)]
    if role == "spawn.fork_server":  # its workers run the user's code
        command, environment = hash_seed.wrap(command, environment)
    with unowned(), contextlib.ExitStack() as stack:
        if sys.platform != "win32":  # the child inherits the mask, until it can ignore SIGINT
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            **options,
        )


def open_log() -> IO[bytes]:
    """A file for an interpreter's stderr. A full disk is no reason not to start it."""
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:
        return open(os.devnull, "r+b", buffering=0)


def last_line(log: IO[bytes]) -> str:
    with contextlib.suppress(ValueError, IndexError):  # it is closed, or empty
        log.seek(0)
        return (log.read() or b"").decode(errors="replace").strip().splitlines()[-1]
    return ""


def main() -> None:
    role, descriptors = sys.argv[2], [int(word) for word in sys.argv[3:]]
    sys.argv[:] = [""]
    if sys.platform == "win32":
        import msvcrt

        descriptors[SOCKETS:] = [msvcrt.open_osfhandle(h, 0) for h in descriptors[SOCKETS:]]
    else:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
    importlib.import_module(f"nbcancel.devices.{role}").main(*descriptors)
