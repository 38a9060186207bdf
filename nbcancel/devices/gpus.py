"""Finds NVIDIA GPUs through NVML, which does not start CUDA in this process."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_RELEASE_SECONDS = 10.0


class Gpu(NamedTuple):
    uuid: str
    model: str
    memory_bytes: int


class NoGpus(Exception):
    """Its text says why none can be found."""


def discover() -> list[Gpu]:
    """Those that CUDA would see, in the order of ``CUDA_VISIBLE_DEVICES``."""
    with _nvml() as nvml:
        handles = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
        whole = [_describe(nvml, handle) for handle in handles]
        slices = [_describe(nvml, part) for handle in handles for part in _slices(nvml, handle)]
    found = visible(whole, slices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not found:
        raise NoGpus("CUDA_VISIBLE_DEVICES hides them all" if whole else "the driver lists none")
    return found


def visible(whole: list[Gpu], slices: list[Gpu], setting: str | None) -> list[Gpu]:
    """CUDA's rule: indices or starts of UUIDs, as far as the first that names no single GPU."""
    if setting is None:
        return whole
    found: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            matches = whole[int(entry) : int(entry) + 1]
        else:
            named = entry.startswith(("GPU-", "MIG-"))
            matches = [gpu for gpu in whole + slices if named and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in found:
            return []
        found += matches
    return found


def environment_for(gpu: Gpu | None) -> dict[str, str]:
    """What makes a worker see this GPU alone, whatever the notebook's environment says."""
    if gpu is None:
        return {}
    return {"CUDA_VISIBLE_DEVICES": gpu.uuid, "NBCANCEL_PINNED_ENV": "CUDA_VISIBLE_DEVICES"}


def used_bytes(gpu: Gpu) -> int | None:
    """By all processes: in a container, NVML's pids are not ours."""
    with contextlib.suppress(NoGpus), _nvml() as nvml:
        return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).used)
    return None


def wait_until_released(gpu: Gpu, pids: Iterable[int]) -> None:
    """Wait until the driver has let go of these ended processes, and memory use has settled."""
    ended, before, limit = set(pids), None, time.monotonic() + _RELEASE_SECONDS
    with contextlib.suppress(NoGpus), _nvml() as nvml:
        handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        while time.monotonic() < limit:
            users = {user.pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            used = nvml.nvmlDeviceGetMemoryInfo(handle).used
            if not users & ended and before is not None and used >= before:
                return
            before = used
            time.sleep(0.05)


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise NoGpus("finding GPUs needs nvidia-ml-py: pip install nvidia-ml-py") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoGpus(f"NVIDIA's driver says: {error}") from None


def _describe(nvml: Any, handle: Any) -> Gpu:
    memory = 0
    with contextlib.suppress(nvml.NVMLError):  # unknown where the GPU shares the host's memory
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), memory)


def _slices(nvml: Any, handle: Any) -> Iterator[Any]:
    """The GPU's MIG instances."""
    with contextlib.suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(nvml.NVMLError):
                yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
