"""Functions for workers to run. They are here so that a worker need not import pytest."""

import ctypes
import itertools
import operator
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nbcancel.variables import HoldsRuntime


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.005)


def mark(path):
    """Write this process's pid to a file, which appears whole."""
    partial = Path(f"{path}.partial")
    partial.write_text(str(os.getpid()))
    partial.rename(path)


def spin(started):
    mark(started)
    while True:
        pass


def mark_and_call(path, *native_call):
    """No bytecode runs after the mark appears, so a cancel cannot land before the call."""
    partial = Path(f"{path}.partial")
    partial.write_text(str(os.getpid()))
    list(itertools.starmap(operator.call, [(os.rename, str(partial), str(path)), native_call]))


def hold_gil(started):
    mark_and_call(started, sum, range(10**12))


def block_in_c(started):
    """Native code that has let go of the GIL, and that no signal wakes."""
    mutex = ctypes.create_string_buffer(64)
    libc = ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    mark_and_call(started, libc.pthread_mutex_lock, mutex)


def gate(started, release):
    mark(started)
    wait_for(release)
    return os.getpid()


def segfault(*_):
    ctypes.string_at(0)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def start_tree(with_daemon=True):
    """Start a child and a daemon whose parent has exited. Returns their pids."""
    child = subprocess.Popen(["sleep", "600"])
    if not with_daemon:
        return (child.pid,)
    script = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True, "
    script += "stdout=s.DEVNULL).pid)"
    daemon = subprocess.check_output([sys.executable, "-c", script])
    return child.pid, int(daemon)


def is_imported(name):
    return name in sys.modules


def blas_threads(*_):
    import numpy  # noqa: F401
    from threadpoolctl import threadpool_info

    return max(pool["num_threads"] for pool in threadpool_info())


class Resident:
    """Counts from 0. It stays in its worker as a framework's value does, without the import."""

    def __init__(self, ballast=None):
        self.ballast = ballast
        self.count = -1

    def __next__(self):
        self.count += 1
        return self.count

    def __reduce__(self):
        raise HoldsRuntime("it needs a runtime")


class Strikes:
    """Calls ``action`` where it is unpickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        return self.action, ()
