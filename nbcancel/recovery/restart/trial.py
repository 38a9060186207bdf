"""A throwaway interpreter, which shows that a fresh one starts and what it will fail to load.

Invariant: it leaves no trace. It frees nothing, so no finalizer runs, and it shares the kernel's
resource tracker, as one of its own would unlink the shared memory that it had opened.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from multiprocessing import reduction
from typing import IO, Any, NoReturn

from nbcancel._util import Recovery, debug
from nbcancel._util.files import file_in_memory
from nbcancel.recovery.reports import CannotRestart
from nbcancel.recovery.restore.resource_trackers import ResourceTrackers
from nbcancel.recovery.time_limit import raise_if_stopped
from nbcancel.variables import tracker
from nbcancel.variables.archive import Loader, Stored

from . import fresh_process

if sys.platform == "win32":
    import msvcrt
    from multiprocessing.connection import PipeConnection as _PipeEnd

    from nbcancel._util import win32
else:
    from multiprocessing.connection import Connection as _PipeEnd

_PROGRAM = "import sys; sys.path[:] = {path}; from {module} import main; main{arguments!r}"
_START_SECONDS = 60
_LOOK_SECONDS = 0.05
# The kernel may hold all of their memory.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "NBCANCEL_PINNED_ENV": "CUDA_VISIBLE_DEVICES"}


class TrialInterpreter:
    """The trial. It starts at once, so that its imports overlap with the packing. Close it."""

    def __init__(
        self, command: list[str], path: list[str], folder: str, app_module: str, *, loads: bool
    ) -> None:
        """Unless it ``loads``, it ends as soon as it has started."""
        self._arguments, self._loads = (command, path, folder, app_module), loads
        self._start()

    def _start(self) -> None:
        command, path, folder, app = self._arguments
        self._pipe, theirs = multiprocessing.Pipe()
        self._log: IO[bytes] = file_in_memory()
        self._recovery = Recovery(restarts=True)
        ResourceTrackers().before_recovery(self._recovery)
        arguments = theirs.fileno(), app, self._loads
        program = _PROGRAM.format(path=path, module=__name__, arguments=arguments)
        with theirs:
            kept = self._recovery.handles if os.name == "nt" else self._recovery.descriptors
            kept.add(theirs.fileno())
            self._process = fresh_process.start(
                [*command, "-c", program],
                self._recovery.descriptors,
                self._recovery.handles,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                cwd=folder,
            )

    def close(self) -> None:
        if sys.platform != "win32" and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # as macOS says it
                os.killpg(self._process.pid, signal.SIGKILL)  # what a value has started too
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()

    def wait_for_start(self) -> None:
        try:
            self._receive(time.monotonic() + _START_SECONDS)
        except (EOFError, ConnectionError):
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines else "it gave no reason"
            why = f"a new Python process does not start ({cause})"
            # Its last line, from Python or from the system, is all that is known of the cause.
            raise CannotRestart(why, is_for_memory="memory" in cause.lower()) from None

    def load(self, archive: Stored, groups: Collection[int]) -> tuple[dict[str, str], set[int]]:
        """Try those groups. Returns what fails and why, and the groups that end the process."""
        fatal, count = set[int](), len(archive.descriptors)
        while True:
            at = None
            self._pipe.send((count, archive.contents, {*groups}, fatal, self._recovery))
            for number in archive.descriptors:
                _send_file(self._pipe, number, self._process.pid)
            try:
                while isinstance(message := self._receive(), int):
                    at = message
            except (EOFError, ConnectionError):
                if at is None:
                    raise CannotRestart(
                        "importing your modules crashes a new Python process"
                    ) from None
                debug("loading group %d ended the trial", at)
                fatal.add(at)
                self.close()
                self._start()
                self.wait_for_start()
            else:
                return message, fatal

    def _receive(self, give_up_at: float = float("inf")) -> Any:
        while not self._pipe.poll(_LOOK_SECONDS):
            raise_if_stopped()
            if time.monotonic() > give_up_at:
                raise CannotRestart("a new Python process did not start in time")
        return self._pipe.recv()


def _send_file(pipe: Any, number: int, pid: int) -> None:
    if sys.platform == "win32":  # where send_handle gives a copy that cannot be read
        pipe.send(win32.copy_handle(msvcrt.get_osfhandle(number), pid))
    else:
        reduction.send_handle(pipe, number, pid)


def _receive_file(pipe: Any) -> int:
    if sys.platform == "win32":
        return msvcrt.open_osfhandle(pipe.recv(), 0)
    return reduction.recv_handle(pipe)


def main(descriptor: int, app_module: str, loads: bool) -> NoReturn:
    pipe, alive = _PipeEnd(descriptor), list[object]()
    for module in (app_module, f"{__package__}.boot", "nbcancel._api"):
        importlib.import_module(module)
    try:
        pipe.send("started")
        if not loads:
            os._exit(0)
        count, index, groups, fatal, recovery = pipe.recv()
        stored = Stored([_receive_file(pipe) for _ in range(count)], index)
        ResourceTrackers().after_recovery(recovery)
        gc.disable()
        tracker.start()
        os.environ.update(_NO_GPUS)
        loader = Loader(stored, vars(sys.modules["__main__"]))
        for each in loader.groups:
            each.be_trial(alive.append)
        with loader.with_state(but=fatal):
            loader.install_own_modules()
            for number in sorted(groups - fatal):
                pipe.send(number)
                loader.load(loader.groups[number])
        pipe.send({name: why.removeprefix("lost: ") for name, why in loader.troubles.items()})
    finally:
        os._exit(0)
