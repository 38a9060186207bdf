"""Forks the kernel so that the cell which follows cannot tell.

Invariant: if a fork might hang, or leave a copy that cannot run, there is no fork.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import random
import resource
import sys
import threading
import time
import warnings
from collections.abc import Iterator

from nbcancel._util import HelperThread, memory, participants, procfs
from nbcancel.cancel import unowned

_IGNORE_ALL = ("ignore", None, Warning, None, 0)
_OMP_PAUSE_SOFT = 1


class Unsafe(Exception):
    """Why there is no snapshot, as it is told to the user."""


def users_threads() -> list[threading.Thread]:
    """The threads that may run the user's code or a library's."""
    return [thread for thread in threading.enumerate() if not _is_plumbing(thread)]


def _is_plumbing(thread: threading.Thread) -> bool:
    if isinstance(thread, HelperThread):
        return not thread.name.startswith("nbcancel-step")
    return (
        thread is threading.main_thread()
        or type(thread).__module__.startswith(("ipykernel.", "IPython.", "zmq.utils."))
        or thread.name == "IOPub"
        or thread.name.endswith("(_watch_pipe_fd)")
    )


def fork(threads: list[threading.Thread]) -> int:
    if memory.spare() < 0:
        raise Unsafe("memory was short")
    _openmp.pause()
    state = random.getstate()
    with _unnoticed():
        _check_at_rest(threads)
        try:
            pid = participants.fork_snapshot()
        except OSError as error:
            raise Unsafe(f"the kernel could not fork: {error.strerror}") from None
    if pid == 0:
        random.setstate(state)  # Python reseeds a child
    return pid


def _check_at_rest(threads: list[threading.Thread]) -> None:
    """OpenBLAS waits for its threads before a fork, for ever if another thread is using them."""
    pid, ids = os.getpid(), [thread.native_id for thread in threads if thread.native_id]
    if not ids:
        return
    for _ in range(6):
        # One that waits for the GIL looks asleep, and would be in BLAS a moment later.
        before = [procfs.cpu_seconds(pid, each) for each in ids]
        time.sleep(0.001)
        woke = "numpy" in sys.modules and before != [procfs.cpu_seconds(pid, each) for each in ids]
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        busy = any(procfs.is_running(pid, thread_id) for thread_id in ids)
        kept_the_gil = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw == switches
        if kept_the_gil and not (busy or woke):
            return
    raise Unsafe("another thread was computing")


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    # catch_warnings() would make Python forget which warnings it has already shown once.
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE_ALL)
    # Hugging Face's tokenizers print a warning in the child, unless this is set.
    hush = "tokenizers" in sys.modules and "TOKENIZERS_PARALLELISM" not in os.environ
    pid = os.getpid()
    if hush:
        os.putenv("TOKENIZERS_PARALLELISM", "false")
    try:
        with unowned():
            yield
    finally:
        filters.remove(_IGNORE_ALL)
        if hush and os.getpid() == pid:
            os.unsetenv("TOKENIZERS_PARALLELISM")


class _OpenMP:
    """GNU OpenMP hangs in a child, unless its threads were ended before the fork."""

    def __init__(self) -> None:
        self._module_count = 0
        self._libraries: dict[str, ctypes.CDLL] = {}

    def pause(self) -> None:
        if len(sys.modules) != self._module_count or "numba" in sys.modules:
            self._module_count = len(sys.modules)  # numba loads its own late, with no import
            for path in _loaded_libraries(b"libgomp"):
                if path not in self._libraries:
                    self._libraries[path] = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for library in self._libraries.values():
            if hasattr(library, "omp_pause_resource_all"):
                library.omp_pause_resource_all(_OMP_PAUSE_SOFT)

    @property
    def hangs_in_a_child(self) -> bool:
        return not all(hasattr(lib, "omp_pause_resource_all") for lib in self._libraries.values())


class _LinkMap(ctypes.Structure):
    pass


_LinkMap._fields_ = (
    ("address", ctypes.c_void_p),
    ("name", ctypes.c_char_p),
    ("dynamic", ctypes.c_void_p),
    ("next", ctypes.POINTER(_LinkMap)),
)
_RTLD_DI_LINKMAP = 2


def _loaded_libraries(prefix: bytes) -> Iterator[str]:
    """From the loader's own list: reading /proc/self/maps takes many times as long."""
    program, entry = ctypes.PyDLL(None), ctypes.POINTER(_LinkMap)()
    dlinfo = program.dlinfo if hasattr(program, "dlinfo") else ctypes.PyDLL("libdl.so.2").dlinfo
    dlinfo(ctypes.c_void_p(program._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
    while entry:
        name = entry[0].name or b""
        if name.rpartition(b"/")[2].startswith(prefix):
            yield os.fsdecode(name)
        entry = entry[0].next


_openmp = _OpenMP()


def why_a_copy_cannot_go_on(runtimes: list[str]) -> str | None:
    if runtimes:
        return f"a copy of the kernel cannot run {' or '.join(runtimes)}"
    return "a copy of the kernel cannot run this OpenMP" if _openmp.hangs_in_a_child else None
