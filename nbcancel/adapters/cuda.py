"""What NVIDIA's driver says about this process, whichever library has started it.

No library can be asked instead. ``torch.cuda.is_available()``, a ``backward()`` on the CPU and
TensorFlow's list of devices all start the driver and leave their own flags unset, and no fork made
after that can use CUDA.

Invariant: nothing here loads the driver, starts it or makes a context, and a fork of a process that
had started it never calls it. Only primary contexts are seen, which are those that frameworks use.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable

from nbcancel._util import debug, format_duration, spawn

_SUCCESS = 0
# The statuses after which every call in the context fails, until the process ends.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, *range(714, 720), 721, 810, 911})
# A query waits for no work, but may for a lock of the driver's that another thread holds.
_QUERY_SECONDS = 0.5
# Loading and starting the driver takes longer than this.
_START_SECONDS = 0.005


class _Driver:
    """The driver, once some library has loaded it."""

    def __init__(self) -> None:
        self.library: ctypes.CDLL | None = None
        self._started_in = 0
        if hasattr(os, "register_at_fork"):  # in the child, the driver says that it is not started
            os.register_at_fork(before=self.is_started)

    def is_started(self) -> bool:
        if not self._started_in and (library := self.library or _if_loaded()):
            self.library, status = library, library.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
            if status == _SUCCESS or status in _STICKY:
                debug("CUDA has been started")
                self._started_in = os.getpid()
        return bool(self._started_in)

    @property
    def is_usable(self) -> bool:
        return self.is_started() and self._started_in == os.getpid()


def _if_loaded() -> ctypes.CDLL | None:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        handle = find("nvcuda.dll")
        return ctypes.CDLL("nvcuda.dll", handle=handle) if handle else None
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


class _Check:
    """One call in each active context, on a thread of its own.

    That leaves the caller's current context alone, and lets it give up. A thread that waits for a
    GPU spins and cannot be ended, so later callers wait for that same one.
    """

    def __init__(self, call: Callable[[ctypes.CDLL], int]) -> None:
        self._call = call
        self._latest: tuple[threading.Thread, list[int]] | None = None

    def statuses(self, seconds: float) -> tuple[list[int], bool]:
        """Those so far, and whether that is all of them."""
        if not (self._latest and self._latest[0].is_alive()):
            found: list[int] = []
            try:
                self._latest = spawn("cuda", self._run, _driver.library, found), found
            except RuntimeError:  # no room for its stack
                raise MemoryError from None
        thread, found = self._latest
        thread.join(seconds)
        is_done = not thread.is_alive()
        return found.copy(), is_done

    def _run(self, cuda: ctypes.CDLL, found: list[int]) -> None:
        count, device, active = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        flags, context = ctypes.c_uint(), ctypes.c_void_p()
        found.append(cuda.cuDeviceGetCount(ctypes.byref(count)))
        for ordinal in range(count.value):
            status = cuda.cuDeviceGet(ctypes.byref(device), ordinal) or (
                cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            )
            if active.value:  # or this would make the context
                status = status or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            if status:
                found.append(status)
            elif active.value:
                found.append(cuda.cuCtxSetCurrent(context) or self._call(cuda))
                cuda.cuCtxSetCurrent(None)
                cuda.cuDevicePrimaryCtxRelease_v2(device)


_driver = _Driver()
# Not a copy to the host, which would wait for the work of one stream only.
_synchronize = _Check(lambda cuda: int(cuda.cuCtxSynchronize()))
_query = _Check(lambda cuda: int(cuda.cuStreamQuery(None)))


def is_started() -> bool:
    """Whether this process has started CUDA, or is a fork of one that had."""
    return _driver.is_started()


def was_started_lately() -> bool:
    """As ``is_started``, but it may answer for a moment ago. A search for it is not free."""
    return _is_started_at(time.monotonic() // _START_SECONDS)


@functools.lru_cache(maxsize=1)
def _is_started_at(moment: float) -> bool:
    return is_started()


def trouble(seconds: float) -> str:
    """Why GPU memory cannot be read now, or "". It waits that long for work on a GPU to end."""
    if not _driver.is_usable:
        return "only the process that started CUDA can read that" if is_started() else ""
    statuses, is_done = _synchronize.statuses(seconds)
    debug("CUDA's statuses are %s; is that all: %s", statuses, is_done)
    if error := next(filter(None, statuses), None):
        return f"CUDA has failed with {_name(error)}"
    return "" if is_done else f"the GPU's work did not end within {format_duration(seconds)}"


def sticky_error() -> str:
    """The name of the error that has ruined a context, or "". It waits for no work on a GPU."""
    statuses = _query.statuses(_QUERY_SECONDS)[0] if _driver.is_usable else []
    return next((_name(status) for status in statuses if status in _STICKY), "")


def _name(status: int) -> str:
    name = ctypes.c_char_p()
    if _driver.library:
        _driver.library.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"
