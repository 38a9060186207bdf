"""Keeps a kernel's child processes out of reach of the front end's Stop.

Stop is a SIGINT for the kernel's whole process group, which would hit every earlier cell's
children. So new children join one other group instead.

Invariant: whatever is in that group ends with the kernel, as it would have in the kernel's own. A
guardian in the group waits on a pipe that only the kernel holds, and then signals the group. A
process that has left the group was detached on purpose, and stays.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import threading

from nbcancel._util import participants
from nbcancel.adapters.ownership import Exemption, exemption
from nbcancel.cancel import unowned

# The outer shell exits at once: a cell that waits for all its children must not wait for this.
_GUARDIAN = """# nbcancel guardian
trap '' INT TERM HUP
exec 3<&0
(read _ <&3; kill -s TERM 0; sleep 1; kill -s KILL 0) &
echo $!
"""

_lock = threading.RLock()
_wanted = False
_group = 0
_guardian = 0
_lifeline: int | None = None


def start(exported: tuple[int, int, int] | None = None) -> None:
    """Shelter the processes that are started from now on. Only for a process with no terminal."""
    global _wanted, _group, _guardian, _lifeline
    _wanted = os.name == "posix"
    if exported:
        _group, _guardian, _lifeline = exported
        os.set_inheritable(_lifeline, False)


def export() -> tuple[int, int, int] | None:
    """What ``start`` needs to go on with the same guardian after an ``exec``."""
    if _lifeline is None:
        return None
    os.set_inheritable(_lifeline, True)
    return _group, _guardian, _lifeline


def descriptors() -> set[int]:
    """What a snapshot must keep open, so that sheltered processes outlive a move to it."""
    return set() if _lifeline is None else {_lifeline}


def stop() -> None:
    """Shelter no more. The guardian stays for as long as it has something to guard."""
    global _wanted
    _wanted = False
    with _lock:
        if _has_guardian() and not _guards_anything():
            with contextlib.suppress(OSError):
                os.kill(_guardian, signal.SIGKILL)
            _drop_lifeline()


def terminate_all() -> None:
    """Ask all sheltered processes to end, as ipykernel asks its own group when it shuts down."""
    if _has_guardian():
        with contextlib.suppress(OSError):
            os.killpg(_group, signal.SIGTERM)


def group() -> int:
    """The process group for a child that is about to start, or 0 to leave it in this one."""
    if not _wanted or _is_apart():
        return 0
    with _lock:
        if not _has_guardian():
            _drop_lifeline()
            with contextlib.suppress(OSError, ValueError), unowned():
                _start_guardian()
        return _group if _lifeline is not None else 0


def enter(process_group: int) -> None:
    with contextlib.suppress(OSError):
        os.setpgid(0, process_group)


def _is_apart() -> bool:
    return exemption() is Exemption.APART or participants.is_forking_snapshot


def _start_guardian() -> None:
    global _group, _guardian, _lifeline
    reader, writer = os.pipe()
    try:
        with subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN],
            stdin=reader,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            process_group=0,
        ) as starter:
            assert starter.stdout is not None
            _guardian = int(starter.stdout.readline())
    except BaseException:
        os.close(writer)
        raise
    finally:
        os.close(reader)
    _group, _lifeline = starter.pid, writer


def _has_guardian() -> bool:
    if _lifeline is None:
        return False
    poller = select.poll()
    poller.register(_lifeline, 0)  # only an error is reported: nobody is reading any more
    return not poller.poll(0)


def _guards_anything() -> bool:
    import psutil

    for pid in set(psutil.pids()) - {_guardian}:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == _group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _drop_lifeline() -> None:
    global _lifeline
    lifeline, _lifeline = _lifeline, None
    if lifeline is not None:
        with contextlib.suppress(OSError):
            os.close(lifeline)


def _in_forked_child() -> None:
    global _lock, _wanted
    _lock = threading.RLock()
    if not _is_apart():  # a snapshot may become the kernel
        _wanted = False
        _drop_lifeline()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
