"""Starts the worker processes of one device.

Invariant: a worker starts with the modules that its own imports would give it now. A template that
was made under another environment, search path or set of packages is dropped, with all its imports.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

from nbcancel._util import platform, spawn
from nbcancel.devices.wire.channel import Channel, keep_from_children
from nbcancel.devices.wire.protocol import Ends
from nbcancel.devices.worker import imported_packages

from .bootstrap import start_interpreter

# Variables that change all the time, and that no library reads on import.
_VOLATILE = {"_", "OLDPWD", "PWD", "PYTEST_CURRENT_TEST", "COLUMNS", "LINES"}
_EXIT_SECONDS = 5
# A second copy of a framework must not be what uses up the memory.
_SPARE_BYTES = 1 << 30


class _Template:
    def __init__(self, requests: socket.socket, environment: dict[str, str]) -> None:
        keep_from_children(requests)
        self.requests = requests
        self.environment = environment
        # Some libraries set variables on import, here and in the kernel alike.
        self.set_by_imports: set[tuple[str, str]] = set()
        self.packages = imported_packages.last_changes()
        self.modules: set[str] = set()
        # This process's search path at those imports, without what they added to it.
        self.path: list[str] = []
        self.added_to_path: set[str] = set()
        self.sought: set[str] = set()
        self.found_elsewhere: set[tuple[str, int]] = set()

    def path_now(self) -> list[str]:
        return [
            entry for entry in imported_packages.search_path() if entry not in self.added_to_path
        ]

    def suits(self, environment: Mapping[str, str]) -> bool:
        if self.modules and (
            self.path != self.path_now()
            or self.found_elsewhere != imported_packages.elsewhere(self.path, self.sought)
        ):
            return False
        return self.packages == imported_packages.last_changes() and all(
            self.expects(key, environment.get(key)) for key in {*environment, *self.environment}
        )

    def expects(self, key: str, value: str | None) -> bool:
        known = value == self.environment.get(key) or (key, value) in self.set_by_imports
        return known or key in _VOLATILE

    def dismiss(self) -> None:
        _dismiss(self.requests)

    def ask(self, descriptors: Sequence[int]) -> None:
        socket.send_fds(self.requests, [b"."], descriptors)


class Launcher:
    """Any thread may use it. ``overrides`` are environment variables for this device alone."""

    def __init__(self, overrides: Mapping[str, str]) -> None:
        self.overrides = dict(overrides)
        self._lock = threading.RLock()
        self._template: _Template | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._inherited: list[psutil.Process] = []
        self._log = open_log()
        self._wanted: imported_packages.Report | None = None
        self._unfit: set[str] = set()
        self._successor: Channel | None = None
        self._closed = False
        self.is_importing = False
        #: The modules that a worker last said it had.
        self.reported: list[str] = []

    def launch(self, ends: Ends) -> None:
        """Start a keeper and its worker, without waiting. The caller still owns ``ends``."""
        with self._lock:
            if self._closed:
                raise OSError("the device has been closed")
            if not platform.LINUX:
                self._start("keeper", ends)
                return
            try:
                self._current().ask(ends)
            except ConnectionError:
                self._drop()
                self._current().ask(ends)

    def import_ahead(self, report: imported_packages.Report) -> None:
        """Have later workers start with the modules that one has imported."""
        has_room = psutil.virtual_memory().available > _SPARE_BYTES
        with self._lock:
            if platform.LINUX and not self._closed and has_room:
                self._wanted = report
                if not self.is_importing:
                    self.is_importing = True
                    spawn("imports", self._import_wanted)
                self.reported = report.names

    def last_words(self) -> str:
        """The last line that a helper process printed, to explain why no worker came."""
        with self._lock, contextlib.suppress(ValueError, IndexError):
            self._log.seek(0)
            return (self._log.read() or b"").decode(errors="replace").strip().splitlines()[-1]
        return ""

    def pids(self) -> list[int]:
        """The processes that all the others descend from."""
        own = [process.pid for process in self._processes if process.returncode is None]
        return own + [process.pid for process in self._inherited if _is_running(process)]

    def descriptors(self) -> set[int]:
        template = self._template
        sockets = [template.requests.fileno()] if template else []
        return set() if self._log.closed else {self._log.fileno(), *sockets} - {-1}

    def take_over(self, descriptors: set[int]) -> None:
        """In a fork that goes on in its parent's place, and has kept these descriptors."""
        self._lock = threading.RLock()
        self._successor, self._wanted, self.is_importing = None, None, False
        if self._template and self._template.requests.fileno() not in descriptors:
            self._template = None
        pids, self._processes, self._inherited = self.pids(), [], []
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self._inherited.append(psutil.Process(pid))

    def close(self) -> None:
        """Call this after the workers have ended."""
        with self._lock:
            self._closed = True
            self._drop()
            self._log.close()
            processes = list(self._processes)
        for process in processes:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        end = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_running, self._inherited)) and time.monotonic() < end:
            time.sleep(0.005)

    def _environment(self) -> dict[str, str]:
        return {**os.environ, **self.overrides}

    def _start(self, role: str, descriptors: Sequence[int]) -> None:
        process = start_interpreter(role, descriptors, self._environment(), log=self._log)
        self._processes = [*(p for p in self._processes if p.returncode is None), process]
        spawn("reaper", process.wait)

    def _current(self) -> _Template:
        environment = self._environment()
        if self._template and not self._template.suits(environment):
            self._drop()
        if self._template is None:
            ours, theirs = blocking_pair()
            self._template = _Template(ours, environment)
            with theirs:
                self._start("template", [theirs.fileno()])
        return self._template

    def _drop(self) -> None:
        if self._template:
            self._template.dismiss()
        if self._successor:
            self._successor.hang_up()
        self._template = None

    def _import_wanted(self) -> None:
        while True:
            with self._lock:
                wanted, self._wanted = self._wanted, None
                if wanted is None or self._closed:
                    self.is_importing = False
                    return
            with contextlib.suppress(OSError):
                while culprit := self._try_successor(wanted):
                    self._unfit.add(culprit)

    def _try_successor(self, wanted: imported_packages.Report) -> str | None:
        """Returns the package that made the successor unfit, if one did."""
        with contextlib.ExitStack() as stack:
            with self._lock:
                if self._closed:
                    return None
                template = self._current()
                names = [name for name in wanted.names if name.partition(".")[0] not in self._unfit]
                if template.modules.issuperset(names):
                    return None
                requests, their_requests = blocking_pair()
                report, their_report = blocking_pair()
                stack.callback(report.close)
                unused = stack.enter_context(contextlib.ExitStack())
                unused.callback(_dismiss, requests)
                keep_from_children(requests)
                channel = self._successor = Channel(report)
                with their_requests, their_report:
                    template.ask([their_requests.fileno(), their_report.fileno()])
            own_path = template.path_now()
            path = own_path if wanted.has_callers_path else wanted.path
            channel.send((names, path))
            culprit: str | None
            culprit, after_imports, added, sought = channel.receive()
            with self._lock:
                template.set_by_imports |= after_imports.items()
                # A worker that set a variable or a path for itself may have imported other code.
                same = {*wanted.path} <= {*path, *added, *template.added_to_path} and all(
                    template.expects(key, value) or key.endswith("_CACHE_DIR")
                    for key, value in wanted.environment.items()
                )
                if culprit is None and same and self._template is template:
                    unused.pop_all()
                    template.dismiss()
                    template.requests = requests
                    template.modules.update(names)
                    template.path, template.sought = own_path, template.sought | sought
                    template.added_to_path.update(added)
                    template.found_elsewhere = imported_packages.elsewhere(
                        own_path, template.sought
                    )
            return culprit


def open_log() -> IO[bytes]:
    """For a helper's last words. A full disk is no reason not to start it."""
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError:
        return open(os.devnull, "r+b", buffering=0)


def _dismiss(requests: socket.socket) -> None:
    """Closing alone would go unseen while a snapshot of this process holds a copy."""
    with requests, contextlib.suppress(OSError):
        requests.shutdown(socket.SHUT_RDWR)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def blocking_pair() -> tuple[socket.socket, socket.socket]:
    """Connected sockets that ``socket.setdefaulttimeout`` has no hold on."""
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)
    return pair
