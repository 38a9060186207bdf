"""The user's files and databases, whose contents have moved on without the snapshot.

Invariant: each ends up working, or closed so that using it raises. None writes what it remembers.
"""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any

from nbcancel._util import Participant, Recovery, Stage, debug, suppress_and_log
from nbcancel.kernel.application import KernelApp
from nbcancel.recovery import reports
from nbcancel.recovery.snapshot import descriptors
from nbcancel.recovery.time_limit import run_with_timeout

from .history import History
from .live_objects import SHELVES, imported, instances, of_kind, to_mend

_LOCK_SECONDS = 0.25
_COMPRESSORS = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile"}


class UserFiles(Participant):
    """Flushes them in the process that is given up, and reopens or closes them after a rollback."""

    stage = Stage.OBJECTS

    def __init__(self, app: KernelApp, history: History) -> None:
        self._app, self._history = app, history
        #: What the snapshot has let go of, from when it is to roll back.
        self.cut: list[descriptors.Descriptor] = []
        self._losses: list[str] = []

    def losses(self, recovery: Recovery) -> list[str]:
        return [] if recovery.restarts else self._losses

    def before_recovery(self, recovery: Recovery) -> None:
        """Write what an orderly exit would have. That walks over all objects, so look first."""
        ours = self._app.before_snapshot(), self._history.path
        if recovery.from_snapshot or not descriptors.any_is_written(*ours):
            return
        compressors = imported(_COMPRESSORS)
        streams = instances(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, *compressors)
        _unless_locked(methodcaller("flush"), streams)
        _unless_locked(methodcaller("close"), of_kind(streams, *compressors))
        if h5py := sys.modules.get("h5py"):
            _unless_locked(lambda _: [h5py.h5f.flush(file) for file in _hdf5_files()], [None])

    def after_recovery(self, recovery: Recovery) -> None:
        if not recovery.restarts:
            cut, self.cut, self._losses = {each.number: each for each in self.cut}, [], []
            closed = _Mending(cut, recovery.dead).run(to_mend(recovery))
            self._losses = [*closed, *self._app.repair_standard_streams()]


@dataclass
class _Mending:
    """The work of one rollback. It notes what is closed in ``_dead``, by id."""

    _cut: dict[int, descriptors.Descriptor]
    _dead: dict[int, object]

    def run(self, found: list[Any]) -> list[str]:
        """Mend all, and return the losses."""
        sqlite: Any = sys.modules.get("sqlite3")
        mapped = _shared_maps()
        for handler in of_kind(found, logging.FileHandler):
            self._reopen_log(handler)
        # They append, but what they add depends on all that went before.
        for compressor in of_kind(found, *imported(_COMPRESSORS)):
            if descriptor := self._cut.get(_number(compressor)):
                descriptor.flags &= ~os.O_APPEND
        self._close_shelves(of_kind(found, *imported(SHELVES)))
        self._reopen_files(of_kind(found, io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom))
        files = {d.target for d in self._cut.values() if d.is_file}
        paths = sorted(path for path in files - mapped if not path.startswith("/memfd:"))
        if sqlite and files:
            self._close_sqlite(of_kind(found, sqlite.Connection), files)
        if "duckdb" in sys.modules and any(map(_is_duckdb_file, files)):
            self._close_duckdb()
        if "h5py" in sys.modules and files:
            self._close_hdf5()
        streams = [s for s in of_kind(found, io.IOBase, socket.socket) if _number(s) in self._cut]
        self._dead.update((id(stream), stream) for stream in streams)
        # Event loops wake themselves through local socket pairs, which no user would miss.
        linked = (s for s in of_kind(streams, socket.socket) if s.family != socket.AF_UNIX)
        connections = len(set(map(_number, linked)))
        for raw in of_kind(streams, io.FileIO):
            with contextlib.suppress(OSError):
                raw.close()  # or its buffer would go on taking writes that can never arrive
        debug("closed %d files and %d connections", len(paths), connections)
        losses = reports.of_kind("the open files", list(map(_shortest, paths)))
        return losses + [f"open network connections ({connections})"] * bool(connections)

    def _reopen_log(self, handler: Any) -> None:
        """A log only ever adds lines, whichever mode it was opened in."""
        if (descriptor := self._cut.get(_number(handler.stream))) and descriptor.is_file:
            del self._cut[descriptor.number]
            with suppress_and_log():
                handler.stream.buffer.raw.close()
            handler.mode, handler.stream = "a", None

    def _close_shelves(self, shelves: list[Any]) -> None:
        """``dbm.dumb`` holds no descriptor, and rewrites its index by name when it is closed."""
        for shelf in shelves:
            if type(shelf).__module__ == "dbm.dumb":
                shelf._index = None
            elif not isinstance(shelf.dict, dict):
                shelf.cache = {}
            else:
                continue
            self._dead[id(shelf)] = shelf

    def _reopen_files(self, streams: list[Any]) -> None:
        # The stuck process has written what these buffers hold, if their files have grown.
        appended = (d for d in self._cut.values() if d.appends)
        grown = {d.number for d in appended if d.size_now() not in (None, d.status.st_size)}
        for number in grown:
            descriptors.point_at_scratch(number)
        # A lost thread may hold a buffer's lock. This gives it a new one, and empties it.
        unwanted = grown | {d.number for d in self._cut.values() if d.target == os.devnull}
        for buffer in of_kind(streams, io.BufferedWriter, io.BufferedRandom):
            if _number(buffer) in unwanted:
                with suppress_and_log():
                    buffer.__init__(buffer.raw)
        _unless_locked(methodcaller("flush"), [each for each in streams if _number(each) in grown])
        for descriptor in list(self._cut.values()):
            if descriptor.may_go_on and descriptors.reopen(descriptor):
                del self._cut[descriptor.number]

    def _close_sqlite(self, connections: list[Any], files: set[str]) -> None:
        """With dead descriptors it can take no lock, so closing touches neither journal nor WAL."""
        for connection in connections:
            with suppress_and_log():
                try:
                    paths = {row[2] for row in connection.execute("PRAGMA database_list")}
                except sys.modules["sqlite3"].OperationalError:
                    paths = files
                if any(path and os.path.realpath(path) in files for path in paths):
                    self._dead[id(connection)] = connection
                    connection.close()

    def _close_duckdb(self) -> None:
        kind = sys.modules["duckdb"].DuckDBPyConnection
        # These are not tracked by the collector, so they are found through what holds them.
        held = {id(v): v for v in gc.get_referents(*gc.get_objects()) if type(v) is kind}
        default = sys.modules["duckdb"].default_connection
        for connection in (*held.values(), default() if callable(default) else default):
            with suppress_and_log():
                query = "select 1 from duckdb_databases() where path is not null"
                if connection.execute(query).fetchall():
                    connection.execute("PRAGMA disable_checkpoint_on_shutdown")
                    self._dead[id(connection)] = connection
                    connection.close()

    def _close_hdf5(self) -> None:
        """HDF5 cannot close a file without writing, so it writes into a scratch file."""
        h5py = sys.modules["h5py"]
        for file in _hdf5_files():
            with suppress_and_log():
                if (number := file.get_vfd_handle()) in self._cut:
                    descriptors.point_at_scratch(number)
                    h5py.File(file).close()
        for wrapper in instances(h5py.File):
            if not wrapper.id.valid:
                self._dead[id(wrapper)] = wrapper


def _shortest(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        return min(path, os.path.relpath(path), key=len)
    return path


def _hdf5_files() -> list[Any]:
    h5f = sys.modules["h5py"].h5f
    return list(h5f.get_obj_ids(types=h5f.OBJ_FILE))


def _number(stream: Any) -> int:
    known = ("_io", "io", "socket", "ssl", "gzip", "bz2", "lzma")
    if not type(stream).__module__.startswith(known):
        return -1  # another class may do anything on being asked, such as rolling over to disk
    with suppress_and_log():
        return int(stream.fileno())
    return -1


def _is_duckdb_file(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(12)[8:] == b"DUCK"
    return False


def _shared_maps() -> set[str]:
    lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return {fields[5] for fields in lines if fields[1].endswith("s") and len(fields) > 5}


def _unless_locked(action: Callable[[Any], object], objects: list[Any]) -> None:
    """Act on each, skipping one whose lock is held by a thread that will never release it."""
    remaining = iter(objects)

    def act() -> None:
        for each in remaining:
            with suppress_and_log():
                action(each)

    for _ in range(3 if objects else 0):
        with contextlib.suppress(TimeoutError):
            run_with_timeout(_LOCK_SECONDS, act)
            return
