"""A device whose workers run on this machine."""

from __future__ import annotations

import sys

from nbcancel._util import Recovery, format_bytes
from nbcancel.cancel import SessionClosed
from nbcancel.devices import gpus, resources
from nbcancel.devices.client.job_start import start_job
from nbcancel.devices.client.worker_client import Worker
from nbcancel.devices.client.worker_device import WorkerDevice
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.steps import BaseSession, Job

from .local_process import LocalProcess
from .worker_adoption import WorkerAdoption


class LocalDevice(WorkerDevice):
    """``cpu``, or ``gpu:N`` if it has a ``gpu``. Its workers outlive a rollback."""

    launcher: Launcher | None
    _adoption: WorkerAdoption | None

    def __init__(self, session: BaseSession, name: str, gpu: gpus.Gpu | None = None) -> None:
        self.gpu = gpu
        super().__init__(session, name)

    def start(self, job: Job) -> None:
        start_job(self, job)

    def close(self) -> None:
        self.is_closed = True
        self._end_workers("the session was closed")
        self.after_snapshot()

    def reset(self) -> int:
        launcher = self.launcher
        freed = resources.bytes_freed_by_ending(launcher.pids()) if launcher else 0
        on_gpu = gpus.used_bytes(self.gpu) if self.gpu else None
        pids = self.status().pids
        self._end_workers(f"{self.name} was reset")
        if self.gpu and on_gpu:
            gpus.wait_until_released(self.gpu, pids)
            freed += max(0, on_gpu - (gpus.used_bytes(self.gpu) or 0))
        return freed

    def before_snapshot(self) -> set[int] | None:
        self.after_snapshot()
        self._adoption = adoption = WorkerAdoption(self, self.launcher)
        return adoption.before_snapshot()

    def after_snapshot(self) -> None:
        adoption, self._adoption = self._adoption, None
        if adoption:
            adoption.after_snapshot()

    def before_recovery(self, recovery: Recovery) -> None:
        if self._adoption and not recovery.restarts:
            self._adoption.before_recovery()

    def after_recovery(self, recovery: Recovery) -> None:
        adoption, self._adoption = self._adoption, None
        if adoption:
            self.launcher = self.launcher if self.launcher is adoption.launcher else None
            adoption.after_recovery()
        else:  # another thread made the device as the snapshot was taken
            super().after_recovery(recovery)

    def _begin_afresh(self) -> None:
        super()._begin_afresh()
        self.launcher = self._adoption = None
        # Each process on a GPU takes its own share of the memory, and some frameworks take all.
        self.pool.resize(resources.usable_cores(), is_serial=bool(self.gpu))

    def _about(self) -> str:
        gpu = self.gpu and f"{self.gpu.model}, {format_bytes(self.gpu.memory_bytes)}"
        return f"{gpu or super()._about()}, Python {sys.version.split()[0]}"

    def _memory_bytes(self, pids: tuple[int, ...]) -> int | None:
        return gpus.used_bytes(self.gpu) if self.gpu else resources.resident_bytes(pids)

    def _new_worker(self) -> Worker:
        if self.is_closed:
            raise SessionClosed("this session has been closed")
        self.launcher = self.launcher or Launcher(gpus.environment_for(self.gpu))
        return self.watch(Worker(self.name, LocalProcess().launch(self.launcher), self.run_step))

    def _end_workers(self, reason: str) -> None:
        with self.pool.lock:
            launcher, self.launcher = self.launcher, None
            workers = self._dismiss_workers(reason)
        self._stop_workers(workers)
        if launcher:
            launcher.close()
