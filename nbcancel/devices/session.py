"""The public session: the core's, with adapters and worker devices."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..adapters import registry
from ..core.device import Device, DeviceStatus
from ..core.durations import Duration
from ..core.session import BaseSession
from ..core.waiting import deliver_to

if TYPE_CHECKING:
    from .device import WorkerDevice
    from .reset import ResetReport


class Session(BaseSession):
    """Owns steps and devices. ``timeout`` is the default for each step; 0 means never.

    ``grace`` is how long work may clean up after a timeout or ``close()`` before it is forced,
    and ``shield_limit`` how long those wait for a ``shield()``.
    """

    __module__ = "nbcancel"

    def __init__(
        self, timeout: Duration | None = None, *, grace: Duration = 2, shield_limit: Duration = 60
    ) -> None:
        super().__init__(timeout, grace=grace, shield_limit=shield_limit)
        # Called during a reset, to let go of what only hidden references keep alive.
        self._reset_hooks: list[Callable[[], None]] = []
        self._resetting = threading.Lock()
        self._resetter: int | None = None
        self._why_no_gpu: str | None = None
        registry.acquire()

    @property
    def devices(self) -> list[DeviceStatus]:
        """The state of each device. Looking starts no worker."""
        deliver_to(sys._getframe(1))
        from ..adapters.runtimes import live_runtimes

        return self._statuses(live_runtimes())

    def connect(
        self, address_or_client: Any, name: str = "cluster", keep_alive: Duration | None = 600
    ) -> None:
        """Make a Dask cluster the device ``name``, and each of its workers ``name:N``.

        What runs or lives there is destroyed once the cluster has not heard from this process for
        ``keep_alive``; 0 means never. A cluster that had the name before is released.
        """
        from .remote.cluster import connect

        connect(self, address_or_client, name, keep_alive)

    def disconnect(self, name: str = "cluster") -> None:
        """Cancel the steps on that cluster, and free all that this session has there."""
        from .remote.cluster import disconnect

        disconnect(self, name)

    def reset_devices(self, *names: str) -> ResetReport:
        """Cancel the devices' steps, replace their workers, and run the setup cells again.

        With no names, it resets each device that has been used. Values that are resident in the
        workers are lost; this process and its variables stay.
        """
        from .reset import reset

        self._check_open()
        devices = self._worker_devices(names)
        if self._resetter == threading.get_ident():
            raise RuntimeError("a reset hook cannot reset the devices again")
        with self._resetting:
            self._resetter = threading.get_ident()
            try:
                return reset(self, devices, start_all=bool(names))
            finally:
                self._resetter = None

    def _statuses(self, runtimes_here: list[str]) -> list[DeviceStatus]:
        from .sizes import resident_bytes

        self._add_cpu()
        self._add_gpus()
        kernel, *others = [device.status() for device in list(self._devices.values())]
        memory = resident_bytes(kernel.pids)
        return [replace(kernel, memory_bytes=memory, runtimes=tuple(runtimes_here)), *others]

    def _descriptors(self) -> set[int] | None:
        """Call it just before forking a snapshot, which must keep these. None: try again soon."""
        kept: set[int] = set()
        for device in list(self._devices.values()):
            descriptors = device.descriptors()
            if descriptors is None:
                return None
            kept |= descriptors
        return kept

    def _forget_snapshot(self) -> None:
        """The snapshot has been dropped, so nothing more need be noted for it."""
        for device in list(self._devices.values()):
            device.forget_snapshot()

    def _hand_over(self) -> None:
        """In a kernel that is about to be given up for its snapshot. There is no way back."""
        for device in list(self._devices.values()):
            device.hand_over()

    def _take_over(self, state: object = None) -> None:
        """In the resumed snapshot, once the old kernel can read no more from the workers."""
        self._resetting, self._resetter = threading.Lock(), None
        for name, device in list(self._devices.items()):
            if name != "kernel":
                steps = [s for s in self._unfinished() if s.device == name and not s._is_cell]
                device.take_over(steps)

    def _reset_losses(self, *names: str) -> list[str]:
        return [name for device in self._worker_devices(names) for name in device.held()]

    def _worker_devices(self, names: tuple[str, ...]) -> list[WorkerDevice]:
        from .device import WorkerDevice

        devices = [self._device(name) for name in names] or list(self._devices.values())
        for name, device in list(self._devices.items()):  # a cluster's name covers its numbers
            if name.partition(":")[0] in names and getattr(device, "has_started", False):
                devices.append(device)
        return [device for device in dict.fromkeys(devices) if isinstance(device, WorkerDevice)]

    def _device(self, name: str) -> Device:
        if isinstance(name, str) and (device := self._devices.get(name)):
            return device
        self._add_cpu()
        if name != "cpu":
            self._add_gpus(again=True)
        if isinstance(name, str) and name in self._devices:
            return self._devices[name]
        wants_gpu = str(name).lower().startswith(("gpu", "cuda"))
        hint = f" (no GPU was found; {self._why_no_gpu})" if wants_gpu and self._why_no_gpu else ""
        raise ValueError(f"unknown device {name!r}; choose from: {', '.join(self._devices)}{hint}")

    def _add_cpu(self) -> None:
        if "cpu" not in self._devices:
            from .device import WorkerDevice

            self._devices.setdefault("cpu", WorkerDevice(self, "cpu"))

    def _add_gpus(self, again: bool = False) -> None:
        """Once a GPU has a name it keeps it, as CUDA's own numbering would."""
        from . import gpus
        from .device import WorkerDevice

        if self._why_no_gpu is None or (again and self._why_no_gpu):
            try:
                for index, gpu in enumerate(gpus.discover()):
                    name = f"gpu:{index}"
                    self._devices.setdefault(name, WorkerDevice(self, name, gpu))
                self._why_no_gpu = ""
            except gpus.NoGpus as why:
                self._why_no_gpu = str(why)

    def _release(self) -> None:
        super()._release()
        registry.release()
