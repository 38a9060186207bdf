"""sqlite3 connections after a recovery.

Invariant: none goes on with a transaction or a query that the file has moved on from. An idle one
may go on whatever the abandoned cell did, as SQLite checks its cache before each statement.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbcancel._util import (
    Loss,
    Participant,
    Recovery,
    Stage,
    debug,
    describe_error,
    suppress_and_log,
)
from nbcancel.recovery.restore.live_objects import find, imported, reach_from
from nbcancel.recovery.snapshot import descriptors

from .sql import quoted

_CONNECTION, _CURSOR = "sqlite3:Connection", "sqlite3:Cursor"
_PRAGMAS = "foreign_keys busy_timeout recursive_triggers query_only trusted_schema"


class SqliteConnections(Participant):
    """Those of the user and of libraries such as SQLAlchemy alike."""

    stage = Stage.OBJECTS

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def losses(self, recovery: Recovery) -> list[Loss]:
        if recovery.is_beside_cell:
            return []
        if recovery.restarts:
            users = filter(_files, reach_from(self._namespace, _CONNECTION))
            return [loss for each in users for loss in _not_carried(each)]
        losses = []
        for connection, files in self._cut(recovery):
            recovery.explained |= {each.number for each in files}
            if _is_busy(connection, recovery):
                what = "its transaction or query, as the database has changed since the cell began"
                losses.append(Loss(what, "Connect again to use it.", connection))
            elif any(each.size_now() is None for each in files):
                losses += _not_carried(connection)
        return losses

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        table: dict[str, Any] = {
            _CONNECTION: functools.partial(_reduce, recovery),
            _CURSOR: _reduce_cursor,
        }
        return {kind: table[name] for name in table for kind in imported(name)}

    def unnamed_values(self, recovery: Recovery) -> dict[str, object]:
        registered = _Registered() if imported(_CONNECTION) else None
        return {"sqlite3's converters and adapters": registered} if registered else {}

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        found = self._cut(recovery)
        # One process's connections to a file share its locks and its index, and so their fate.
        unsafe = {
            each.main_file
            for connection, files in found
            for each in files
            if each.size_now() is None or _is_busy(connection, recovery)
        }
        safe = {d.number: d for _, files in found for d in files if d.main_file not in unsafe}
        opened = [each for each in safe.values() if each.reopen()]
        locked = {
            each.number for each in opened if each.lock_again() and each.size_now() is not None
        }
        unsafe |= {each.main_file for each in safe.values() if each.number not in locked}
        descriptors.cut_off(*(each.number for each in opened if each.main_file in unsafe))
        stale = [(c, files) for c, files in found if unsafe & {each.main_file for each in files}]
        again = []
        for connection, files in stale:
            with suppress_and_log(), _on_any_thread(connection):
                if not _is_busy(connection, recovery):
                    again.append((connection, files, _Recipe.of(connection, recovery)))
        _close([connection for connection, _ in stale], recovery)
        for _, files in found:
            for each in files:
                recovery.cut.pop(each.number, None)  # in use again, or closed
        lingering = {n for n, target in descriptors.open_now().items() if target == os.devnull}
        for connection, files, recipe in again:
            try:
                if any(each.number in lingering for each in files):
                    raise OSError("a new connection would share the old one's state")
                recipe.open(connection)
            except Exception as error:
                debug("cannot connect again: %s", describe_error(error))
                loss = Loss("its database cannot be opened", "Connect again to use it.", connection)
                recovery.failures.append(loss)

    def _cut(self, recovery: Recovery) -> list[tuple[Any, list[Any]]]:
        """Each connection, with the descriptors of its databases that are cut."""
        cut = [each for each in recovery.cut.values() if each.is_file]
        paths = (
            (each, _files(each).values()) for each in (find(recovery, _CONNECTION) if cut else ())
        )
        found = ((each, [d for d in cut if d.main_file in files]) for each, files in paths)
        return [(connection, files) for connection, files in found if files]


@dataclass
class _Recipe:
    """All that it takes to make a connection again."""

    options: dict[str, Any]
    #: By schema: a file's URI, or the contents of a database in memory.
    databases: dict[str, str | bytes]
    attributes: dict[str, Any]
    #: The statements that set it up and make its temporary tables, each with its rows.
    setup: list[tuple[str, list[Any]]]

    @staticmethod
    def of(connection: Any, recovery: Recovery) -> _Recipe:
        """Call it inside ``_on_any_thread``."""
        fields = _fields(connection)
        options = {"detect_types": fields.detect_types, "check_same_thread": fields.owner != 0}
        databases = {
            schema: _uri(connection, schema, path)
            if path
            else _contents(connection, schema, recovery)
            for schema, path in _files(connection).items()
            if schema != "temp"
        }
        names = ("isolation_level", "row_factory", "text_factory", "autocommit")
        attributes = {
            name: getattr(connection, name) for name in names if hasattr(connection, name)
        }
        setup: list[tuple[str, list[Any]]] = []
        if "temp" in _files(connection):
            for kind, name, sql in _ask(
                connection, "select type, name, sql from sqlite_temp_master"
            ):
                if sql and not name.startswith("sqlite_"):
                    setup.append((sql if kind == "index" else sql.replace(" ", " TEMP ", 1), []))
                    table = f"temp.{quoted(name)}"
                    if kind == "table" and (rows := _rows(connection, table)):
                        marks = ", ".join("?" * len(rows[0]))
                        setup.append((f"insert into {table} values ({marks})", rows))
        if _ask(connection, "select 'a' like 'A'") == [(0,)]:
            setup.append(("pragma case_sensitive_like = on", []))
        for pragma in _PRAGMAS.split():
            setup += [
                (f"pragma {pragma} = {v}", []) for (v,) in _ask(connection, f"pragma {pragma}")
            ]
        return _Recipe(options, databases, attributes, setup)

    def open(self, connection: Any) -> Any:
        sqlite3 = __import__("sqlite3")
        main = self.databases["main"]
        where = main if isinstance(main, str) else ":memory:"
        sqlite3.Connection.__init__(
            connection, where, uri=True, isolation_level=None, **self.options
        )
        for schema, source in self.databases.items():
            if schema != "main":
                attached = source if isinstance(source, str) else ":memory:"
                connection.execute(f"attach ? as {quoted(schema)}", [attached])
                if isinstance(source, bytes) and source:
                    connection.deserialize(source, name=schema)
            elif isinstance(source, bytes) and source:
                with contextlib.closing(sqlite3.connect(":memory:")) as copy:
                    copy.deserialize(source)  # which could not grow past a gigabyte
                    copy.backup(connection)
        for statement, rows in self.setup:
            connection.executemany(statement, rows) if rows else connection.execute(statement)
        for name, value in self.attributes.items():
            setattr(connection, name, value)
        return connection


class _Registered:
    """Pickles as the calls that register the converters and adapters which sqlite3 has not."""

    def __init__(self) -> None:
        tables = sys.modules["sqlite3"].converters, sys.modules["sqlite3"].adapters
        self._own = [
            {key: f for key, f in each.items() if getattr(f, "__module__", "") != "sqlite3.dbapi2"}
            for each in tables
        ]

    def __bool__(self) -> bool:
        return any(self._own)

    def __reduce__(self) -> Any:
        return _register, tuple(self._own)


def _register(converters: dict[str, Any], adapters: dict[Any, Any]) -> None:
    sqlite3 = __import__("sqlite3")
    for name, converter in converters.items():
        sqlite3.register_converter(name, converter)
    for (kind, _), adapter in adapters.items():
        sqlite3.register_adapter(kind, adapter)


class _Fields(ctypes.Structure):
    """The head of CPython's connection object, for two options that no attribute shows."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("pointers", ctypes.c_void_p * 2),
        ("detect_types", ctypes.c_int),
        ("isolation_level", ctypes.c_void_p),
        *[("autocommit", ctypes.c_int)] * (sys.version_info >= (3, 12)),
        ("checks_thread", ctypes.c_int),
        ("is_initialized", ctypes.c_int),
        ("owner", ctypes.c_ulong),
    )


def _fields(connection: Any) -> Any:
    if not _is_layout_known():
        raise pickle.PicklingError("this Python does not show how it was opened: connect again")
    return _Fields.from_address(id(connection))


@functools.cache
def _is_layout_known() -> bool:
    with contextlib.closing(sys.modules["sqlite3"].connect(":memory:", detect_types=3)) as known:
        seen = _Fields.from_address(id(known))
        return (seen.detect_types, seen.checks_thread, seen.owner) == (3, 1, threading.get_ident())


@contextlib.contextmanager
def _on_any_thread(connection: Any) -> Iterator[None]:
    """Its own thread is stuck or gone. Meanwhile ``owner`` is 0 if it never checked."""
    fields = _fields(connection) if _is_layout_known() else _Fields()
    checks, owner = fields.checks_thread, fields.owner
    fields.checks_thread, fields.owner = 0, owner * checks
    try:
        yield
    finally:
        fields.checks_thread, fields.owner = checks, owner


def _ask(connection: Any, statement: str) -> list[Any]:
    """Whatever the user's factories and overrides."""
    with _on_any_thread(connection), contextlib.ExitStack() as undo:
        undo.callback(setattr, connection, "text_factory", connection.text_factory)
        connection.text_factory = str
        return list(sys.modules["sqlite3"].Cursor(connection).execute(statement))


def _rows(connection: Any, table: str) -> list[Any]:
    """An expression has no declared type, so no converter touches it."""
    columns = _ask(connection, f"pragma temp.table_info({table.removeprefix('temp.')})")
    return _ask(connection, f"select {', '.join(f'+{quoted(c[1])}' for c in columns)} from {table}")


def _files(connection: Any) -> dict[str, str]:
    """By schema, its path or "". There are none if it is closed, or in another thread's hands."""
    if _is_in_mid_call(connection):
        return {}
    with contextlib.suppress(sys.modules["sqlite3"].Error):
        rows = _ask(connection, "pragma database_list")
        return {schema: path and os.path.realpath(path) for _, schema, path in rows}
    return {}


def _call_c(name: str, pointer: int | None, *args: object) -> int:
    """Call SQLite's own function, where Python's build lets us. Otherwise the answer is 0."""
    function = getattr(ctypes.PyDLL(getattr(sys.modules["_sqlite3"], "__file__", None)), name, None)
    if not (function and pointer):
        return 0
    function.restype = ctypes.c_size_t if name == "sqlite3_db_mutex" else ctypes.c_int
    return int(function(ctypes.c_void_p(pointer), *args))


def _is_in_mid_call(connection: Any) -> bool:
    mutex = _is_layout_known() and _call_c("sqlite3_db_mutex", _fields(connection).pointers[0])
    if _call_c("sqlite3_mutex_try", mutex):
        return True
    _call_c("sqlite3_mutex_leave", mutex)
    return False


def _uri(connection: Any, schema: str, path: str) -> str:
    only_reads = _call_c("sqlite3_db_readonly", _fields(connection).pointers[0], schema.encode())
    return f"{Path(path).as_uri()}?mode={'ro' if only_reads else 'rw'}"


def _contents(connection: Any, schema: str, recovery: Recovery) -> bytes:
    is_empty = recovery.is_forecast or _ask(connection, f"pragma {quoted(schema)}.page_count") == [
        (0,)
    ]
    return b"" if is_empty else connection.serialize(name=schema)


def _close(connections: list[Any], recovery: Recovery) -> None:
    """They can take no lock, so they touch no journal.

    While a statement of one lives, SQLite would hand its dead descriptors to new connections.
    """
    cursors = find(recovery, _CURSOR) if connections else []
    for connection in connections:
        with _on_any_thread(connection):
            for each in (*(c for c in cursors if c.connection is connection), connection):
                with suppress_and_log():
                    each.close()
    if connections:
        recovery.objects.clear()  # which has the statements too
        gc.collect()


def _is_reading(cursor: Any) -> bool:
    return any(type(each).__name__ == "Statement" for each in gc.get_referents(cursor))


def _is_busy(connection: Any, recovery: Recovery) -> bool:
    cursors = (each for each in find(recovery, _CURSOR) if each.connection is connection)
    is_exclusive = _ask(connection, "pragma locking_mode") == [("exclusive",)]
    return bool(connection.in_transaction) or is_exclusive or any(map(_is_reading, cursors))


def _not_carried(connection: Any) -> list[Loss]:
    """What a connection lacks that is made again."""
    losses = []
    with suppress_and_log(), contextlib.closing(sys.modules["sqlite3"].connect(":memory:")) as new:
        for pragma, column in (("function_list", 0), ("collation_list", 1)):
            # A function's row tells one that overrides a built-in. A collation's has its rank.
            had, has = (
                {row[column:] for row in _ask(c, f"pragma {pragma}")} for c in (connection, new)
            )
            if own := {row[0] for row in had - has} - {
                "regexp",
                "floor",
                "like",
            }:  # which come back
                what = f"its own {pragma.removesuffix('_list')}s {', '.join(sorted(own))}"
                losses.append(Loss(what, "Create them again.", connection))
        if connection.in_transaction and not any(_files(connection).values()):
            what = "its open transaction, whose changes are kept as if committed"
            losses.append(Loss(what, "", connection))
    return losses


def _reduce(recovery: Recovery, connection: Any) -> Any:
    state = getattr(connection, "__dict__", None)
    if recovery.is_beside_cell:
        return _closed, (type(connection),), state
    if _is_in_mid_call(connection):
        raise pickle.PicklingError("it was in the middle of a statement: connect again")
    if not (files := _files(connection)):
        return _closed, (type(connection),), state
    if connection.in_transaction and any(files.values()):
        raise pickle.PicklingError("it has changes that are not committed")
    with _on_any_thread(connection):
        return _connect, (type(connection), _Recipe.of(connection, recovery)), state


def _connect(kind: Any, recipe: _Recipe) -> Any:
    return recipe.open(kind.__new__(kind))


def _closed(kind: Any) -> Any:
    __import__("sqlite3").Connection.__init__(connection := kind.__new__(kind), ":memory:")
    connection.close()
    return connection


def _reduce_cursor(cursor: Any) -> Any:
    if _is_reading(cursor):
        raise pickle.PicklingError("it has rows that were not read: run its query again")
    state = {name: getattr(cursor, name) for name in ("arraysize", "row_factory")}
    return type(cursor), (cursor.connection,), (None, state)
