"""Tries, in a process like the supervisor's, all that it and a snapshot cannot do without.

A sandbox may refuse any of it. Found out later, that would cost the kernel.
"""

from __future__ import annotations

import faulthandler
import os
import select
import signal
import socket
import sys
from collections.abc import Callable

from nbcancel._util import procfs

from . import program  # noqa: F401 (that it can be imported is the first thing to find out)


def main(kernel: int, listener: int, file: int) -> None:
    """Print what is refused, and fail. The kernel has those two descriptors open."""
    descriptors = f"/proc/{kernel}/fd"
    needs: dict[str, Callable[[], object]] = {
        "to start a process and wait for it": _fork,
        "to tell a process group": lambda: os.getpgid(kernel),
        "a new process group": lambda: os.setpgid(0, 0),
        "to wait for a signal": lambda: signal.sigtimedwait({signal.SIGINT}, 0),
        "a stack for signals": faulthandler.enable,
        "epoll": lambda: select.epoll().close(),
        "the list of threads in /proc": lambda: procfs.thread_ids(kernel)[0],
        "links in /proc": lambda: os.readlink(f"{descriptors}/{file}"),
        "files by way of /proc": lambda: os.close(os.open(f"{descriptors}/{file}", os.O_RDONLY)),
        "sockets by way of /proc": lambda: _connect(f"{descriptors}/{listener}"),
    }
    for name, attempt in needs.items():
        try:
            attempt()
        except (OSError, IndexError):
            print(f"the system refuses {name}")
            sys.exit(1)


def _fork() -> None:
    if os.fork() == 0:
        os._exit(0)
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED)
    except ChildProcessError:  # SIGCHLD is being ignored
        return


def _connect(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as each:
        each.connect(path)
