"""Leaves this interpreter for a fresh one under the same pid.

Invariant: until ``depart``, nothing has been given up. By then the variables are written out in
full, and a fresh interpreter has been seen to start.
"""

from __future__ import annotations

import collections
import contextlib
import linecache
import os
import pickle
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn

from ...adapters import shelter
from ...adapters.ownership import unowned
from ...core.errors import summarize
from ...variables import randomness
from ..hidden import is_ipythons_own
from . import descriptors, luggage, rewiring
from .connections import Connections
from .rewiring import Request

_BOOT = """# nbcancel kernel
import os, socket, sys
for number in {listeners}:  # the user's forked children may hold copies of these
    socket.socket(fileno=number).shutdown(socket.SHUT_RDWR)
for number in map(int, os.listdir("/proc/self/fd")):
    if number > 2 and number not in {kept}:
        os.closerange(number, number + 1)
os.chdir({folder!r})
sys.path[:] = {path}
from nbcancel.kernel.rescue.arrival import main
main({parcel})
"""
_TRIAL = "import sys; sys.path[:] = {path}; import {app}, nbcancel.kernel.rescue.arrival"
_TRIAL_SECONDS = 60
# Room in the manifest's file for what is added at the last moment, such as queued requests.
_LATE_BYTES = 1 << 20
_DOTTED = re.compile(r"\w+(?:\.\w+)+")


class CannotMove(Exception):
    """Why the kernel was left as it is."""


@dataclass
class Manifest:
    """All that the fresh interpreter needs besides the variables."""

    app_class: type
    arguments: list[str]
    path: list[str]
    inputs: tuple[list[str], list[str]]
    sources: dict[str, Any]
    random_states: Any
    extensions: list[str]
    #: Those that cells have imported, as ``import a.b`` leaves only ``a`` among the variables.
    submodules: list[str]
    lost: dict[str, str]
    on_host: list[str]
    #: Whatever the extension wants back.
    extension_state: dict[str, Any] = field(default_factory=dict)
    #: That of the cell that is being served, or else of the next one.
    cell_number: int = 1
    #: The request that is being served, what to print for it, and the error that ends it.
    request: Request | None = None
    report: str = ""
    error: BaseException | None = None
    #: The rest of that request's cell.
    remainder: str = ""
    requests: list[Request] = field(default_factory=list)
    peers: collections.Counter[str] = field(default_factory=collections.Counter)
    shelter: Any = None
    waiter: int | None = None
    #: A descriptor of the working folder, if that has been deleted.
    deleted_folder: int | None = None


class Departure:
    """Making one packs and writes the variables. Raises ``CannotMove``."""

    def __init__(self, app: Any, *, runtimes_go: str) -> None:
        self._app = app
        shell = app.shell
        if not os.path.exists(app.abs_connection_file):
            raise CannotMove("the kernel's connection file is gone")
        names = [name for name in shell.user_ns.copy() if not is_ipythons_own(shell, name)]
        try:
            with _start_trial(app) as trial:
                packed = luggage.pack(shell.user_ns, names, runtimes_go=runtimes_go)
                _check(trial)
            self.manifest = _manifest(app, packed)
        except MemoryError as error:
            what = str(error) or "the variables"
            raise CannotMove(f"there is not enough memory to move {what}") from None
        except OSError as error:
            raise CannotMove(summarize(error)) from None
        self._files = contextlib.ExitStack()
        try:
            self._file = self._files.enter_context(luggage.open_private_file(packed))
            luggage.write(packed, self._file)
            self._parcel = self._files.enter_context(descriptors.file_in_memory())
            _overwrite(self._parcel, (self.manifest, bytes(_LATE_BYTES)))
        except (OSError, MemoryError) as error:
            self.abandon()
            raise CannotMove(f"the variables could not be written ({summarize(error)})") from None

    def abandon(self) -> None:
        with contextlib.suppress(OSError):  # the disk is still full
            self._files.close()

    def depart(self) -> NoReturn:
        manifest, variables = self.manifest, self._file.fileno()
        manifest.shelter = shelter.export()
        parcel, folder = self._parcel, _starting_folder()
        kept = [variables, parcel.fileno(), *shelter.descriptors()]
        if folder != os.curdir:
            manifest.deleted_folder = os.open(os.curdir, os.O_PATH)
            kept.append(manifest.deleted_folder)
        _overwrite(parcel, (manifest, variables))
        listeners = Connections(self._app).numbers(listening=True)
        for number in (*kept, *listeners):
            os.set_inheritable(number, True)
        boot = _BOOT.format(
            listeners=listeners, kept=kept, folder=folder, path=_path(), parcel=parcel.fileno()
        )
        rewiring.restore_standard_streams(self._app)
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGINT})  # until it can be handled
        os.execve(sys.executable, [*_interpreter(), "-c", boot], os.environ)


def _manifest(app: Any, packed: luggage.Luggage) -> Manifest:
    shell, history = app.shell, app.shell.history_manager
    return Manifest(
        app_class=type(app),
        arguments=list(app.argv),
        path=list(sys.path),
        inputs=(list(history.input_hist_parsed), list(history.input_hist_raw)),
        sources={k: v for k, v in linecache.cache.copy().items() if len(v) == 4 and v[1] is None},
        random_states=randomness.capture(),
        extensions=sorted(shell.extension_manager.loaded),
        submodules=_imported_by(history.input_hist_parsed),
        lost=packed.lost,
        on_host=packed.on_host,
    )


def _imported_by(cells: list[str]) -> list[str]:
    names = {name for cell in cells if "import" in cell for name in _DOTTED.findall(cell)}
    return sorted(names & sys.modules.keys())


def _overwrite(file: IO[bytes], value: object) -> None:
    pickle.dump(value, file, 5)
    file.seek(0)
    file.flush()


def _path() -> list[str]:
    """Without the working folder, whose files must not shadow what the kernel itself imports."""
    return [str(folder) for folder in sys.path if folder]


def _starting_folder() -> str:
    """IPython and many libraries cannot start in a folder that has been deleted."""
    try:
        os.getcwd()
    except OSError:
        return os.sep
    return os.curdir


def _interpreter() -> list[str]:
    """The command and the options that this Python was started with."""
    words = sys.orig_argv[1:]
    end = next((at for at, word in enumerate(words) if word in ("-m", "-c")), 0)
    return [sys.executable, *(word for word in words[:end] if word != "-P"), "-P"]


def _start_trial(app: Any) -> subprocess.Popen[bytes]:
    program = _TRIAL.format(path=_path(), app=type(app).__module__)
    with unowned():
        return subprocess.Popen(
            [*_interpreter(), "-c", f"{program}; import os; os._exit(0)"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=_starting_folder(),
            start_new_session=True,
        )


def _check(trial: subprocess.Popen[bytes]) -> None:
    try:
        complaint = trial.communicate(timeout=_TRIAL_SECONDS)[1]
    except subprocess.TimeoutExpired:
        trial.kill()
        raise CannotMove("a fresh interpreter did not start in time") from None
    if trial.returncode:
        lines = complaint.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
        raise CannotMove(f"a fresh interpreter does not start ({lines[-1]})")
