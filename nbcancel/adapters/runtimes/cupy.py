"""CuPy."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from .base import Runtime


class CuPy(Runtime):
    name = "CuPy"
    module = "cupy"
    packages = frozenset({"cupy", "cupyx", "cupy_backends"})

    def is_live(self) -> bool:
        # CuPy's own queries would start CUDA. The driver, if it is loaded, answers without that.
        try:
            if sys.platform == "win32":
                driver = ctypes.CDLL("nvcuda.dll")
            else:
                driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        except OSError:
            return False
        count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        driver.cuDeviceGetCount(ctypes.byref(count))  # leaves 0 before CUDA has been started
        for device in range(count.value):
            driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            if active.value:
                return True
        return False

    def holds(self, value: object) -> bool:
        return not isinstance(value, BaseException)

    def to_host(self, value: Any) -> Any:
        return value.get() if hasattr(value, "get") and hasattr(value, "shape") else NotImplemented

    def free_caches(self) -> None:
        cupy = sys.modules["cupy"]
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
