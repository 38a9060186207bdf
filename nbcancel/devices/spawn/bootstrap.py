"""Starts a fresh interpreter in one of nbcancel's roles. It never imports the user's script."""

from __future__ import annotations

import contextlib
import importlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from nbcancel._util import hash_seed
from nbcancel._util.detached import start_detached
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
_SOCKETS = 3  # how many of a worker's ends are sockets; pipes follow


def start_interpreter(
    role: str,
    descriptors: Sequence[int],
    environment: Mapping[str, str],
    *,
    detach: bool = True,
    log: IO[bytes] | None = None,
    adopt: Callable[[int], object] = bool,
) -> subprocess.Popen[bytes]:
    """Run ``main(*descriptors)`` of the module ``role`` of ``devices``; -1 is none.

    On Windows, ``adopt`` is given its pid before that begins.
    """
    folder = str(Path(__file__).parents[3])
    flags = ["-P", "-u", *["-O"] * sys.flags.optimize, *["-s"] * sys.flags.no_user_site]
    command = [sys.executable, *flags, "-c", _BOOT, folder, role]
    if sys.platform == "win32":
        return _start_on_windows(command, descriptors, environment, log, adopt)
    command += map(str, descriptors)
    if role == "spawn.fork_server":  # its workers run the user's code
        command, environment = hash_seed.wrap(command, environment)
    # The child inherits the mask, until it can ignore SIGINT.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with unowned():
            return start_detached(
                command,
                detach=detach,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[fd for fd in descriptors if fd >= 0],
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


if sys.platform == "win32":
    import msvcrt

    from nbcancel._util import win32

    def _start_on_windows(
        command: list[str],
        descriptors: Sequence[int],
        environment: Mapping[str, str],
        log: IO[bytes] | None,
        adopt: Callable[[int], object],
    ) -> subprocess.Popen[bytes]:
        """Sockets cannot be inherited there, so all is copied into the process once it exists."""
        python, variables = win32.real_python()
        with unowned():
            process = subprocess.Popen(
                [python, *command[1:]],
                env={**environment, **variables},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=log or subprocess.DEVNULL,
                # A hidden console of its own, which its children share and no Ctrl-C reaches.
                creationflags=subprocess.CREATE_NO_WINDOW,
            )
        assert process.stdin is not None
        # If it has ended already, its log says why. If this fails, it ends for want of input.
        with process.stdin, contextlib.suppress(OSError):
            adopt(process.pid)
            sockets = [_share_socket(each, process.pid) for each in descriptors[:_SOCKETS]]
            handles = map(msvcrt.get_osfhandle, descriptors[_SOCKETS:])
            pipes = [win32.copy_handle(each, process.pid) for each in handles]
            process.stdin.write(marshal.dumps((sockets, pipes)))
        return process

    def _share_socket(descriptor: int, pid: int) -> bytes | None:
        """Not by inheritance: under Wine 8, an inherited handle is no socket."""
        if descriptor < 0:
            return None
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            copy.setblocking(True)  # a default timeout has changed the mode, which copies share
            return copy.share(pid)

    def _receive_descriptors() -> list[int]:
        sockets, pipes = marshal.loads(sys.stdin.buffer.read())
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        descriptors = [socket.fromshare(each).detach() if each else -1 for each in sockets]
        return descriptors + [msvcrt.open_osfhandle(each, os.O_NOINHERIT) for each in pipes]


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
        descriptors = _receive_descriptors()
    else:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
    importlib.import_module(f"nbcancel.devices.{role}").main(*descriptors)
