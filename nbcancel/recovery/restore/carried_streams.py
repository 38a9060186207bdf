"""Takes open files, pipes and connections through a restart.

Invariant: the descriptor itself outlasts the exec, so its offset and its locks do, and its other
end notices nothing. One that no value of the fresh interpreter has taken up is closed.
"""

from __future__ import annotations

import codecs
import contextlib
import csv
import gc
import io
import os
import pickle
import socket
import stat
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from nbcancel._util import Participant, Recovery
from nbcancel._util.own_descriptors import is_open, read_at, write_at
from nbcancel.cancel import DeviceLost

from . import streams
from .live_objects import find, imported, refusing
from .streams import BUFFERS, COMPRESSORS, number_of

_LINE_BYTES = 1 << 20
_NEWLINES = ("", "\n", "\r", "\r\n")
# By descriptor, in the fresh interpreter: what had been read from it, and not yet been used.
_arrived: dict[int, bytes] = {}


class CarriedStreams(Participant):
    """Writes out what is buffered, and hands over the descriptors of what is in the archive."""

    def __init__(self, namespace: dict[str, Any], files: Callable[[], list[int]]) -> None:
        self._namespace, self._files = namespace, files

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        wanted = recovery.carried.setdefault("streams", {})

        def taking(make: Callable[..., Any], describe: Callable[[Any], Any]) -> Any:
            def reduce(stream: Any) -> Any:
                if (number := number_of(stream)) in recovery.cut:
                    raise pickle.PicklingError("the stopped cell may have used it: open it again")
                if number <= 2 or not (arguments := describe(stream)):
                    return NotImplemented
                wanted[number] = b""
                return make, (number, *arguments)

            return reduce

        def of_socket(each: Any) -> Any:
            plain = type(each) is socket.socket
            return plain and (each.family, each.type, each.proto, each.gettimeout())

        wrappers = imported("tempfile:_TemporaryFileWrapper")
        connections: dict[type, Callable[[Any], Any]] = {
            socket.socket: taking(_socket, of_socket),
            Connection: taking(_connection, lambda each: (each.readable, each.writable)),
        }
        if sys.platform == "win32":  # where these have no descriptor
            kinds = (*connections, *imported("multiprocessing.connection:PipeConnection"))
            connections = dict.fromkeys(kinds, refusing("connect again to use it"))
        return {
            **connections,
            io.FileIO: taking(_file, lambda raw: (raw.mode, raw.name, raw.closefd)),
            **dict.fromkeys((io.BufferedReader, *BUFFERS), _reduce_buffer),
            io.TextIOWrapper: _reduce_text,
            type(csv.writer(io.StringIO())): _reduce_csv_writer,
            **dict.fromkeys(wrappers, _reduce_temporary_file),
        }

    def before_recovery(self, recovery: Recovery) -> None:
        if not recovery.restarts or recovery.kernel_lives:
            return
        wanted, settled = recovery.carried.setdefault("streams", {}), set(recovery.cut)
        compressed = {number_of(each) for each in find(recovery, *COMPRESSORS)}
        failed = wanted.keys() & settled

        def settle(stream: Any) -> None:
            if (number := number_of(stream)) in wanted.keys() - settled - compressed:
                settled.add(number)
                failed.add(number)
                wanted[number] = _unread(stream) if stream.readable() else b""
                failed.remove(number)

        layers = (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom)
        streams.unless_locked(settle, [each for kind in layers for each in find(recovery, kind)])
        streams.flush(recovery)  # no sooner, as a text file then tells a wrong position
        for number in list(wanted):
            if number in failed or not is_open(number):
                del wanted[number]
        # What `os.open` has returned is only a number, and any number may happen to be one of ours.
        numbers = {value for value in self._namespace.copy().values() if type(value) is int}
        numbers -= recovery.descriptors
        bare = numbers.intersection(self._files()) - set(map(number_of, find(recovery, io.FileIO)))
        recovery.carried["bare_descriptors"] = bare
        recovery.descriptors |= wanted.keys() | bare


def receive(recovery: Recovery) -> None:
    """In the fresh interpreter, before it can start a child that would inherit them."""
    _arrived.update(recovery.carried.get("streams", {}))
    for number in (*_arrived, *recovery.carried.get("bare_descriptors", ())):
        os.set_inheritable(number, False)


def close_unclaimed() -> None:
    while _arrived:
        os.close(_arrived.popitem()[0])


def _unread(stream: Any) -> bytes:
    """Take back what it has read ahead: a file's offset moves, and a pipe's data is returned."""
    number = stream.fileno()
    getattr(stream, "buffer", stream).flush()
    # Windows says that a pipe can seek.
    can_seek = stream.seekable() and not stat.S_ISFIFO(os.fstat(number).st_mode)
    if can_seek:
        with contextlib.suppress(OSError, OverflowError):  # a text file that was iterated over
            os.lseek(number, stream.tell(), os.SEEK_SET)
            return b""
    # What it has read may end inside a character, so let it see the rest of that line.
    offset = os.lseek(number, 0, os.SEEK_CUR) if can_seek else None
    rest = (
        b""
        if offset is None
        else b"".join(read_at(number, _LINE_BYTES, offset).partition(b"\n")[:2])
    )
    with streams.at_scratch(number):
        write_at(number, rest, 0)
        ahead = stream.read()
    if isinstance(ahead, str):
        if offset is not None and _newline(stream) is None and stream.newlines:
            ahead = ahead.replace("\n", stream.newlines)  # which fails if there are several kinds
        ahead = ahead.encode(stream.encoding.removesuffix("-sig"), stream.errors)
    if offset is None:
        return bytes(ahead)
    os.lseek(number, offset + len(rest) - len(ahead), os.SEEK_SET)
    return b""


def _take(number: int) -> bytes:
    if number not in _arrived:
        raise DeviceLost("it could not be kept open: open it again")
    return _arrived.pop(number)


class _Pipe(io.FileIO):
    """One that first gives what an earlier interpreter had read from it."""

    ahead = b""

    def readinto(self, target: Any) -> int:
        taken, self.ahead = self.ahead[: len(target)], self.ahead[len(target) :]
        target[: len(taken)] = taken
        return len(taken) or super().readinto(target)

    def readall(self) -> bytes:
        taken, self.ahead = self.ahead, b""
        return taken + super().readall()


def _file(number: int, mode: str, name: object, closefd: bool) -> io.FileIO:
    ahead = _take(number)
    if sys.platform == "win32" and "a" in mode:
        from nbcancel._util import win32

        win32.make_appending(number)
    raw: Any = (_Pipe if ahead else io.FileIO)(number, mode, closefd)
    vars(raw).update({"name": name} | ({"ahead": ahead} if ahead else {}))
    return raw  # type: ignore[no-any-return]


def _socket(number: int, family: int, kind: int, protocol: int, timeout: Any) -> socket.socket:
    _take(number)
    made = socket.socket(family, kind, protocol, number)
    made.settimeout(timeout)
    return made


def _connection(number: int, readable: bool, writable: bool) -> Connection:
    _take(number)
    return Connection(number, readable, writable)


def _reduce_buffer(buffer: Any) -> Any:
    if buffer.closed or number_of(buffer) <= 2 or not isinstance(buffer.raw, io.FileIO):
        return NotImplemented
    return type(buffer), (buffer.raw,)


def _reduce_text(text: Any) -> Any:
    if text.closed or type(text) is not io.TextIOWrapper or 0 <= number_of(text) <= 2:
        return NotImplemented
    has_mark = codecs.lookup(text.encoding).name in ("utf-16", "utf-32")
    if text.readable() and (has_mark or not isinstance(text.buffer, (io.BufferedReader, *BUFFERS))):
        raise pickle.PicklingError("it has read ahead: open it again")
    options = text.encoding, text.errors, _newline(text), text.line_buffering, text.write_through
    return _text, (text.buffer, options, vars(text))


def _text(buffer: Any, options: Any, attributes: dict[str, Any]) -> io.TextIOWrapper:
    vars(text := io.TextIOWrapper(buffer, *options)).update(attributes)
    return text


def _newline(text: Any) -> str | None:
    """The argument that it was opened with, which no attribute shows."""
    held = gc.get_referents(text)
    is_universal = any(type(each) is io.IncrementalNewlineDecoder for each in held)
    possible = ("",) if is_universal else _NEWLINES
    return next((each for each in held if type(each) is str and each in possible), None)


def _reduce_csv_writer(writer: Any) -> Any:
    names = "delimiter quotechar escapechar doublequote skipinitialspace lineterminator quoting"
    (write,) = (each for each in gc.get_referents(writer) if hasattr(each, "__self__"))
    return _csv_writer, (write.__self__, {n: getattr(writer.dialect, n) for n in names.split()})


def _csv_writer(file: Any, dialect: dict[str, Any]) -> Any:
    return csv.writer(file, **dialect)


def _reduce_temporary_file(wrapper: Any) -> Any:
    closer = vars(wrapper)["_closer"]
    options = {"delete_on_close": closer.delete_on_close} if sys.version_info >= (3, 12) else {}
    deletes = closer.delete and not closer.close_called
    return _temporary_file, (wrapper.file, wrapper.name, deletes, options)


def _temporary_file(file: Any, name: str, deletes: bool, options: dict[str, Any]) -> Any:
    return tempfile._TemporaryFileWrapper(file, name, deletes, **options)
