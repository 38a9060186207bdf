"""Leaves this interpreter for a fresh one under the same pid.

Invariant: until ``depart``, nothing has been given up. By then the variables are written out in
full, and a fresh interpreter has been seen to start and, if anybody can be asked, to load them.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import os
import pickle
import signal
import sys
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn

from nbcancel._util import memory
from nbcancel.adapters.processes import child_process_group
from nbcancel.cancel import summarize
from nbcancel.kernel.hidden import is_ipythons_own
from nbcancel.variables import archive
from nbcancel.variables.archive import RuntimesGo

from . import descriptors, hangs, pools, rewiring
from .connections import Connections
from .rewiring import Request
from .trial import CannotStart, Trial

_BOOT = """# nbcancel kernel
import os, socket, sys
for number in {listeners}:  # the user's forked children may hold copies of these
    socket.socket(fileno=number).shutdown(socket.SHUT_RDWR)
for number in map(int, os.listdir("/proc/self/fd")):
    if number > 2 and number not in {kept}:
        os.closerange(number, number + 1)
os.chdir({folder!r})
sys.path[:] = {path}
from nbcancel.recovery.arrival import main
main({parcel})
"""
# Room in the manifest's file for what is added at the last moment, such as queued requests.
_LATE_BYTES = 1 << 20


class CannotMove(Exception):
    """Why the kernel was left as it is."""


@dataclass
class Manifest:
    """All that the fresh interpreter needs besides the variables."""

    app_class: type
    arguments: list[str]
    inputs: tuple[list[str], list[str]]
    extensions: list[str]
    lost: dict[str, str]
    on_host: list[str]
    new_versions: str
    #: What a trial failed to load, and why, and what there was no memory to try.
    will_fail: dict[str, str] = field(default_factory=dict)
    untried: list[str] = field(default_factory=list)
    #: The archive's groups that must not be loaded.
    fatal: set[int] = field(default_factory=set)
    #: When the deadline of the cell that is being served is over.
    deadline: float | None = None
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
    shared: pools.Shared | None = None
    waiter: int | None = None
    #: A descriptor of the working folder, if that has been deleted.
    deleted_folder: int | None = None


class Departure:
    """Making one packs and writes the variables. Raises ``CannotMove``."""

    def __init__(
        self, app: Any, runtimes_go: RuntimesGo, *, in_cell: bool, tries_loading: bool = False
    ) -> None:
        """``in_cell`` as for ``archive.pack``. ``tries_loading`` adds what fails to the losses."""
        self._app = app
        #: The steps and threads that end with this interpreter.
        self.ended: list[str] = []
        self._files = contextlib.ExitStack()
        if not os.path.exists(app.abs_connection_file):
            raise CannotMove("the kernel's connection file is gone")
        try:
            start = _interpreter(), _path(), _starting_folder(), type(app).__module__
            with contextlib.ExitStack() as stack:
                stack.callback((trial := Trial(*start)).close)
                doubtful = self._write(runtimes_go, in_cell)
                trial.wait_for_start()
                if tries_loading:
                    self._try_loading(trial, doubtful)
        except BaseException as error:
            self.abandon()
            if not isinstance(error, MemoryError | OSError | CannotStart | CannotMove):
                raise
            why = summarize(error) if isinstance(error, OSError) else str(error)
            if isinstance(error, MemoryError):
                why = f"there is not enough memory to move {why or 'the variables'}"
        else:
            return
        gc.collect()  # the pickles must not outlive the attempt, as they would in a traceback
        raise CannotMove(why)

    def _write(self, runtimes_go: RuntimesGo, in_cell: bool) -> dict[int, tuple[list[str], int]]:
        """Returns the names and the size of each group that might not load."""
        shell, history = self._app.shell, self._app.shell.history_manager
        names = [name for name in shell.user_ns.copy() if not is_ipythons_own(shell, name)]
        packed = archive.pack(shell.user_ns, names, runtimes_go, hangs.unless_it_hangs, in_cell)
        self.manifest = Manifest(
            app_class=type(self._app),
            arguments=list(self._app.argv),
            inputs=(list(history.input_hist_parsed), list(history.input_hist_raw)),
            extensions=sorted(shell.extension_manager.loaded),
            lost=packed.lost,
            on_host=packed.on_host,
            new_versions=packed.new_versions,
        )
        try:
            has_room = sum(group.size for group in packed.groups) < memory.spare()
            file = descriptors.file_in_memory() if has_room else descriptors.file_on_disk()
            self._file = self._files.enter_context(file)
            packed.write(file)
            self._parcel = self._files.enter_context(descriptors.file_in_memory())
            _overwrite(self._parcel, (self.manifest, bytes(_LATE_BYTES)))
        except (OSError, MemoryError) as error:
            raise CannotMove(f"the variables could not be written ({summarize(error)})") from None
        groups = enumerate(packed.groups)
        return {at: ([*map(str, g.names)], g.size) for at, g in groups if not g.is_plain}

    def _try_loading(self, trial: Trial, doubtful: dict[int, tuple[list[str], int]]) -> None:
        manifest, tried, room = self.manifest, set(), memory.spare()
        for index, (names, size) in sorted(doubtful.items(), key=lambda group: group[1][1]):
            if (room := room - 2 * size) > 0:
                tried.add(index)
            else:
                manifest.untried += names
        if tried:
            manifest.will_fail, manifest.fatal = trial.load(self._file, tried)
            names = [name for index in manifest.fatal for name in doubtful[index][0]]
            manifest.lost |= dict.fromkeys(names, "loading it ends the interpreter")

    def abandon(self) -> None:
        with contextlib.suppress(OSError):  # the disk is still full
            self._files.close()

    def depart(self) -> NoReturn:
        manifest, variables = self.manifest, self._file.fileno()
        manifest.shelter, manifest.shared = child_process_group.export(), pools.Shared.here()
        parcel, folder = self._parcel, _starting_folder()
        kept = [
            variables,
            parcel.fileno(),
            *child_process_group.descriptors(),
            *manifest.shared.descriptors(),
        ]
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
