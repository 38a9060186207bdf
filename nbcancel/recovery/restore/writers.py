"""Files that are whole only once their writer is closed: archives, Parquet, Excel, HDF5, shelves.

Invariant: a writer that does not go on is closed by the process whose view of the file is true. If
that one has crashed, the snapshot may add an index at the file's end, but overwrites nothing. The
private names of these libraries are here.
"""

from __future__ import annotations

import contextlib
import io
import operator
import os
import pickle
import struct
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from nbcancel._util import Loss, Participant, Recovery, Stage, own_descriptors, suppress_and_log
from nbcancel.recovery.snapshot import descriptors
from nbcancel.recovery.snapshot.descriptors import Descriptor
from nbcancel.recovery.time_limit import run_with_timeout

from . import streams
from .live_objects import disable, find, imported, reduce_to_blank, refusing
from .streams import COMPRESSORS, number_of
from .user_files import shortest

_ZIP, _TAR, _HDF5 = "zipfile:ZipFile", "tarfile:TarFile", "h5py:File"
_PARQUET, _EXCEL = "pyarrow.parquet:ParquetWriter", "pandas:ExcelWriter"
_ARROW = ("pyarrow.ipc:RecordBatchFileWriter", "pyarrow.ipc:RecordBatchStreamWriter")
_ZIP_MEMBER_WRITER = "zipfile:_ZipWriteFile"
_FINAL = "it is closed properly, but cannot be added to: begin a new file"
_USED = "the stopped cell may have used it: open it again"
_HDF5_SECONDS = 1.0
# Each may write through one that comes later.
_OUTERMOST_FIRST = (_EXCEL, _PARQUET, _HDF5, _ZIP, _TAR, *COMPRESSORS)
_ZIP_MAGIC = b"PK\3\4"
_ZIP_MEMBER = struct.Struct("<4sHHHHHLLLHH")


class Writers(Participant):
    """Closes them properly, and opens again after a restart those that can be appended to."""

    stage = Stage.OBJECTS

    def losses(self, recovery: Recovery) -> list[Loss]:
        if recovery.restarts:
            return []
        losses = []
        for writer, file in _cut(recovery):
            recovery.explained.add(file.number)
            what = f"its file {shortest(file.target)} has changed since the cell began"
            is_final = isinstance(writer, (*imported(_PARQUET),))
            remedy = "Write the rest to a new file." if is_final else "Open it again, to append."
            losses.append(Loss(what, remedy, writer, is_always_told=True))
        what, remedy = "its file has changed since the cell began", "Write the rest to a new file."
        has_cut_files = any(each.before for each in recovery.cut.values())
        opaque = _opaque(recovery, recovery.used_by_cell) if has_cut_files else []
        return losses + [Loss(what, remedy, each) for each in opaque] + _stale_shelves(recovery)

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        def unless_cut(reduce: Callable[[Any, str], Any]) -> Callable[[Any], Any]:
            def reduce_open(writer: Any) -> Any:
                number = _number(writer, recovery)
                file = recovery.cut.get(number) or recovery.files.get(number)
                path = file.target if file else _path_of(number, recovery)
                if number in recovery.cut:
                    raise pickle.PicklingError(_USED)
                return (
                    reduce(writer, path)
                    if path and os.path.isfile(path)
                    else _reduce_without_file(writer)
                )

            return reduce_open

        def reduce_in_hdf5(item: Any) -> Any:
            """Each ``item.file`` is a new object, and a file opened twice takes two closes."""
            if not (item.id.valid and item.name):
                return NotImplemented
            files = (each for each in find(recovery, _HDF5) if each.id.valid)
            file = next((each for each in files if each.id.fileno == item.id.fileno), None)
            return operator.getitem, (item.file if file is None else file, item.name)

        def reduce_shelf(index: Any) -> Any:
            if recovery.kernel_lives or any(it.thing is index for it in _stale_shelves(recovery)):
                raise pickle.PicklingError(_USED)
            return NotImplemented

        table = {_ZIP: _reduce_zip, _TAR: _reduce_tar, _HDF5: _reduce_hdf5, _EXCEL: _reduce_excel}
        table |= {_PARQUET: refusing(_FINAL)} | dict.fromkeys(COMPRESSORS, _reduce_compressor)
        found = {kind: unless_cut(table[name]) for name in table for kind in imported(name)}
        refusals = {
            **dict.fromkeys(_ARROW, _FINAL),
            _ZIP_MEMBER_WRITER: "it is closed, with what had been written to it",
            "h5py:AttributeManager": "take it from its file again",
        }
        found |= {k: refusing(why) for name, why in refusals.items() for k in imported(name)}
        found |= dict.fromkeys(imported("dbm.dumb:_Database"), reduce_shelf)
        return found | dict.fromkeys(imported("h5py:Group", "h5py:Dataset"), reduce_in_hdf5)

    def before_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts and not recovery.kernel_lives:
            for writer, file in _cut(recovery):
                _finish_stale(writer, file, recovery)
            close(recovery, None, None)
            stale = {id(loss.thing) for loss in _stale_shelves(recovery)}
            shelves = [
                each for each in find(recovery, "shelve:Shelf") if id(each.dict) not in stale
            ]
            _call_each("sync", shelves)

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        losses = self.losses(recovery)
        for writer, file in _cut(recovery):
            _finish_stale(writer, file, recovery)
        stale = {id(loss.thing) for loss in losses}
        for shelf in find(recovery, "shelve:Shelf"):
            if id(shelf.dict) in stale:
                shelf.cache = {}
        for loss in losses:
            if type(loss.thing).__module__ == "dbm.dumb":
                loss.thing._index = None  # or it would write that, by name, as it is closed
            elif not isinstance(loss.thing, (*imported(_HDF5, *COMPRESSORS),)):  # which are closed
                disable(loss)


def close(recovery: Recovery, paths: Container[str] | None, used: Container[int] | None) -> None:
    """Close writers, in the process whose view of their files is true.

    They are those of ``paths``, and where the file is not known, those whose ids are in ``used``.
    None stands for all.
    """
    opaque = _opaque(recovery, used) if paths or paths is None else []
    _call_each("close", opaque)
    sinks = (vars(each).get("where") for each in opaque)
    _call_each("flush", [each for each in sinks if hasattr(each, "flush")])
    for kind in _OUTERMOST_FIRST:
        wanted = {}
        for each in find(recovery, kind):
            path = _path_of(number := _number(each, recovery), recovery)
            if os.path.isfile(path) and (paths is None or path in paths):
                wanted[number] = each
        members = find(recovery, _ZIP_MEMBER_WRITER) if kind == _ZIP else []
        _call_each("close", [each for each in members if each._zipfile in wanted.values()])
        _call_each("close", list(wanted.values()))
        streams.flush(recovery, wanted)  # a file object that it was given stays open


def _opaque(recovery: Recovery, used: Container[int] | None) -> list[Any]:
    """Arrow's writers whose files cannot be told."""
    parquet = [w for w in find(recovery, _PARQUET) if w.is_open and _number(w, recovery) < 0]
    return [w for w in (*parquet, *find(recovery, *_ARROW)) if used is None or id(w) in used]


def _call_each(method: str, objects: list[Any]) -> None:
    """A large workbook takes long, and a lock may never be released."""
    for each in objects:
        with suppress_and_log():
            run_with_timeout(lambda: 0, operator.methodcaller(method), each)


def _number(writer: Any, recovery: Recovery) -> int:
    """The descriptor that it writes to or reads from, or -1."""
    state = vars(writer)
    with contextlib.suppress(Exception):
        if "_id" in state:  # a stuck thread may hold h5py's one lock
            return int(run_with_timeout(_HDF5_SECONDS, lambda: writer.id.get_vfd_handle()))
        if "is_open" in state:
            return _number_of_parquet(writer, recovery) if writer.is_open else -1
        if "_handles" in state:
            return number_of(state["_handles"].handle)
        if "members" in state:
            inner = getattr(writer.fileobj, "fileobj", None)  # a stream has a layer more
            return -1 if writer.closed else max(number_of(writer.fileobj), number_of(inner))
        return number_of(state.get("fp", writer))
    return -1


def _path_of(number: int, recovery: Recovery) -> str:
    """Where the system does not tell, the name that it was opened by may still lead to it."""
    if path := own_descriptors.path_of(number):
        return path
    for raw in find(recovery, io.FileIO) if number >= 0 else ():
        with contextlib.suppress(OSError, TypeError):
            if number_of(raw) == number and os.path.samestat(os.fstat(number), os.stat(raw.name)):
                return str(os.path.abspath(raw.name))
    return ""


def _number_of_parquet(writer: Any, recovery: Recovery) -> int:
    """Arrow's file does not tell. Its path may be relative to a folder that has been left."""
    if not isinstance(writer.where, str | os.PathLike):
        return number_of(writer.where)
    targets = {n: path for n in own_descriptors.numbers() if (path := own_descriptors.path_of(n))}
    targets |= {n: each.target for n, each in recovery.files.items()}
    named = [n for n, path in targets.items() if Path(path).name == Path(writer.where).name]
    exact = [n for n in named if targets[n] == os.path.realpath(writer.where)]
    return min(exact or (named if len(named) == 1 else [-1]))


def _cut(recovery: Recovery) -> list[tuple[Any, Descriptor]]:
    found = (
        (each for kind in _OUTERMOST_FIRST for each in find(recovery, kind)) if recovery.cut else ()
    )
    pairs = ((each, recovery.cut.get(_number(each, recovery))) for each in found)
    return [(writer, file) for writer, file in pairs if file and file.is_file]


def _stale_shelves(recovery: Recovery) -> list[Loss]:
    """``dbm.dumb`` holds no descriptor, so its files' times must tell."""
    losses = []
    for index in find(recovery, "dbm.dumb:_Database") if recovery.from_snapshot else ():
        with contextlib.suppress(OSError, AttributeError):
            stamps = (os.stat(path).st_mtime for path in (index._dirfile, index._datfile))
            if index._index is not None and max(stamps) >= recovery.cell_began:
                what = "a shelf that has changed since the cell began"
                losses.append(Loss(what, "Open it again.", index))
    return losses


def _finish_stale(writer: Any, file: Descriptor, recovery: Recovery) -> None:
    """Close it so that it writes nothing, or only an index that the file lacks."""
    with suppress_and_log():
        if hasattr(writer, "filelist"):
            writer._writing = False  # a member that was open is given up
        if _lacks_index(writer, file):
            streams.empty_buffers(recovery, {file.number})
            file.flags |= os.O_APPEND
            file.offset = file.size_now() or 0
            if file.reopen() and hasattr(writer, "filelist"):
                _index_later_members(writer, file)
        elif os.path.lexists(f"/proc/self/fd/{file.number}"):
            descriptors.point_at_scratch(file.number)  # HDF5 cannot close without writing
        _call_each("close", [writer])
        streams.flush(recovery, {file.number})
        with contextlib.suppress(OSError):
            os.fstat(file.number)  # it is still open if somebody else had opened it
            descriptors.cut_off(file.number)


def _lacks_index(writer: Any, file: Descriptor) -> bool:
    if not file.before or (file.size_now() or 0) < max(file.status.st_size, 1):
        return False
    if isinstance(writer, (*imported(_ZIP),)):
        with contextlib.suppress(Exception), sys.modules["zipfile"].ZipFile(file.target):
            return False
        return True
    if isinstance(writer, (*imported(_PARQUET),)):
        with open(file.target, "rb") as data:
            data.seek(-4, os.SEEK_END)
            return data.read() != b"PAR1"
    return False


def _index_later_members(archive: Any, file: Descriptor) -> None:
    """Those that the abandoned cell had written whole."""
    with open(file.target, "rb") as data, contextlib.suppress(struct.error):
        data.seek(archive.start_dir)
        while True:
            at, header = data.tell(), _ZIP_MEMBER.unpack(data.read(_ZIP_MEMBER.size))
            magic, _, flags, method, clock, day, crc, packed, size, name_size, extra_size = header
            if magic != _ZIP_MAGIC:
                break
            name = data.read(name_size).decode("utf-8" if flags & 0x800 else "cp437")
            end = data.seek(extra_size + packed, os.SEEK_CUR)
            # The sizes are filled in last, so one that is half written claims to be empty.
            if end > file.offset or not (packed or data.peek(4)[:4] == _ZIP_MAGIC):
                break
            when = 1980 + (day >> 9), day >> 5 & 15, day & 31, clock >> 11, clock >> 5 & 63, 0
            member = sys.modules["zipfile"].ZipInfo(name, when)
            member.flag_bits, member.compress_type, member.header_offset = flags, method, at
            member.CRC, member.compress_size, member.file_size = crc, packed, size
            archive.filelist.append(member)
    archive.fp.seek(0, os.SEEK_END)
    archive.start_dir, archive._didModify = file.offset, True


def _reduce_without_file(writer: Any) -> Any:
    """What a ``with`` block leaves behind is no loss. One in memory is left to pickle."""
    state = vars(writer)
    if "filelist" in state and state["fp"] is None:  # its list of members is still of use
        return object.__new__, (type(writer),), {**state, "_lock": None}
    if state.get("is_open"):
        raise pickle.PicklingError(_FINAL)
    is_closed = not state or "is_open" in state or getattr(writer, "closed", False)
    if handles := state.get("_handles"):
        is_closed = handles.handle.closed
    return reduce_to_blank(writer, "it had been closed") if is_closed else NotImplemented


def _reduce_zip(archive: Any, path: str) -> Any:
    mode = "r" if archive.mode == "r" else "a"
    options = archive.compression, archive._allowZip64, archive.compresslevel
    return _zip, (type(archive), path, mode, options), {"pwd": archive.pwd}


def _zip(kind: Any, path: str, mode: str, options: Any) -> Any:
    kind(path).close()  # to append to a file that is broken would hide all that is in it
    return kind(path, mode, *options)


def _reduce_tar(archive: Any, path: str) -> Any:
    if archive.mode == "r":
        return sys.modules["tarfile"].open, (path,)
    if type(archive.fileobj).__module__ != "_io":
        raise pickle.PicklingError(_FINAL)
    options = {name: getattr(archive, name) for name in ("dereference", "encoding", "errors")}
    return type(archive), (path, "a", None, archive.format), options


def _reduce_compressor(file: Any, path: str) -> Any:
    return _compressor, (type(file), path, None if file.writable() else file.tell())


def _compressor(kind: Any, path: str, position: int | None) -> Any:
    file = kind(path, "ab" if position is None else "rb")
    if position:
        file.seek(position)
    return file


def _reduce_excel(writer: Any, path: str) -> Any:
    if writer.engine != "openpyxl":
        raise pickle.PicklingError("it is closed properly: open it again with mode='a'")
    # In a new workbook, writing to a sheet that exists adds to it.
    exists = writer.if_sheet_exists if "r+" in writer._mode else "overlay"
    options = {"mode": "a", "if_sheet_exists": exists} if writer.sheets else {}
    formats = {"date_format": writer.date_format, "datetime_format": writer.datetime_format}
    return _excel, (path, options | formats)


def _excel(path: str, options: dict[str, Any]) -> Any:
    import pandas

    return pandas.ExcelWriter(path, engine="openpyxl", **options)


def _reduce_hdf5(file: Any, path: str) -> Any:
    return (type(file), (path, file.mode)) if file.driver == "sec2" else NotImplemented
