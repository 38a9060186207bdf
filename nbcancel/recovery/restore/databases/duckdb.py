"""DuckDB connections after a recovery.

Invariant: one whose file has changed is closed without a checkpoint, as it believes that nobody
else writes there. A new connection then takes its place in the variables, if that loses nothing.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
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
from nbcancel.recovery.restore.live_objects import contents_of, imported, reach_from, replace
from nbcancel.recovery.time_limit import run_with_timeout

from .sql import quoted

_CONNECTION = "duckdb:DuckDBPyConnection"
_ANSWER_SECONDS = 2.0
_DATABASES = "select database_name, path, readonly from duckdb_databases() where not internal"
_SETTINGS = "select name, value from duckdb_settings() where value is not null"
_SESSIONS_OWN = """select view_name from duckdb_views() where temporary and not internal
union select function_name from duckdb_functions() where database_name in ('temp', 'system')"""
_EXTENSIONS = "select extension_name from duckdb_extensions() where loaded"
_TEMPORARY_TABLES = "select table_name, sql from duckdb_tables() where temporary order by table_oid"
_VARIABLES = "select name, value, type from duckdb_variables()"
# They follow from the database, or from what has been done with it.
_NOT_SETTINGS = ("access_mode", "temp_directory", "schema", "search_path", "allowed_")
_COPY, _MARKER = "nbcancel_copy", "nbcancel_marker"


class DuckDBConnections(Participant):
    """Those that anything holds, and the default one."""

    stage = Stage.OBJECTS

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def losses(self, recovery: Recovery) -> list[Loss]:
        if recovery.is_beside_cell:
            return []
        losses = []
        found = reach_from(self._namespace, _CONNECTION) if recovery.restarts else _cut(recovery)
        for connection in found:
            if not recovery.restarts:
                paths = _paths(connection)
                recovery.explained |= {n for n, d in recovery.cut.items() if d.main_file in paths}
            if not (recovery.restarts or _can_be_made_again(connection)):
                what = "its transaction or tables in memory, as its file has changed"
                losses.append(Loss(what, "Connect again to use it.", connection))
            elif own := _unless_stuck(_sessions_own, connection):
                what = f"its registered frames, functions and temporary views {', '.join(own)}"
                losses.append(Loss(what, "Register them again.", connection))
        stale = set() if recovery.restarts else set(map(id, found))
        for each in reach_from(self._namespace) if stale else ():
            if contents_of(each) is None and stale & set(map(id, gc.get_referents(each))):
                losses.append(Loss("its DuckDB file has changed", "Make it again.", each))
        return losses

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        instances: list[tuple[Any, _Instance]] = []

        def reduce(connection: Any) -> Any:
            if recovery.is_beside_cell or not _is_open(connection):
                return _closed, ()
            if _is_in_transaction(connection):
                raise pickle.PicklingError("it has a transaction that is not committed")
            if recovery.from_snapshot and not (recovery.is_forecast or recovery.kernel_lives):
                _renew_threads(connection)
            instance = next((i for c, i in instances if _share_instance(c, connection)), None)
            if instance is None:
                instances.append((connection, instance := _Instance.of(connection, recovery)))
            session = _Session.of(connection, recovery)
            _drop_result(connection)
            return _connect, (instance, session)

        return dict.fromkeys(imported(_CONNECTION), reduce)

    def unnamed_values(self, recovery: Recovery) -> dict[str, object]:
        if recovery.is_beside_cell or not imported(_CONNECTION):
            return {}
        if _unless_stuck(_holds_anything, default := _default()):
            return {"DuckDB's default connection": _Default(default)}
        return {}

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        if stale := _cut(recovery):
            self._connect_again(stale, recovery)
        for connection in _connections():
            _unless_stuck(_renew_threads, connection)

    def _connect_again(self, stale: list[Any], recovery: Recovery) -> None:
        paths, default = {path for each in stale for path in _paths(each)}, _default()
        files = [each for each in recovery.cut.values() if each.main_file in paths]
        recipes = []
        for connection in filter(_can_be_made_again, stale):
            with suppress_and_log():
                made = _Instance.of(connection, recovery), _Session.of(connection, recovery)
                recipes.append((connection, *made))
        with suppress_and_log():
            for connection in stale:
                with contextlib.closing(connection.cursor()) as cursor:
                    cursor.execute("pragma disable_checkpoint_on_shutdown")
            for connection in stale:
                _unless_stuck(methodcaller("close"), connection)
        recovery.objects.clear()
        gc.collect()
        # If something keeps the old instance open, a new connection would be given that.
        is_gone = not any(os.path.lexists(f"/proc/self/fd/{each.number}") for each in files)
        for each in files if is_gone else ():
            del recovery.cut[each.number]
        shared: dict[object, _Instance] = {}
        for old, instance, session in recipes:
            try:
                if not is_gone:
                    raise OSError("the old instance is still open")
                instance = shared.setdefault(frozenset(instance.databases), instance)
                replace(self._namespace, old, new := _connect(instance, session))
                if old is default:
                    _set_default(new)
            except Exception as error:
                debug("cannot connect again: %s", describe_error(error))
                loss = Loss("its file has changed", "Connect again to use it.", old)
                recovery.failures.append(loss)


@dataclass(eq=False)
class _Instance:
    """A database with all that is attached to it, which several connections may share."""

    #: Each one's name, its path or else its contents, and whether it is read-only.
    databases: list[tuple[str, str | bytes, bool]]
    connection: Any = None

    @staticmethod
    def of(connection: Any, recovery: Recovery) -> _Instance:
        rows = _ask(connection, f"{_DATABASES} order by database_name != current_database()")
        copy = "copy from database {} to " + _COPY
        return _Instance(
            [
                (name, os.path.abspath(path), is_read_only)
                if path
                else (name, _saved(connection, [copy.format(quoted(name))], recovery), False)
                for name, path, is_read_only in rows
            ]
        )

    def connect(self) -> Any:
        if self.connection is not None:
            return self.connection.cursor()
        _, source, is_read_only = self.databases[0]
        where = source if isinstance(source, str) else ":memory:"
        made = __import__("duckdb").connect(where, read_only=is_read_only)
        there = {row[0] for row in _ask(made, _DATABASES)}
        for name, source, is_read_only in self.databases:
            if name not in there:
                where = _literal(source if isinstance(source, str) else ":memory:")
                made.execute(f"attach {where} as {quoted(name)}" + " (read_only)" * is_read_only)
            if isinstance(source, bytes):
                _load(made, source, [f"copy from database {_COPY} to {quoted(name)}"])
        self.connection = made
        return made


@dataclass
class _Session:
    """What belongs to one connection alone."""

    settings: dict[str, str]
    place: str
    #: Each temporary table's name, and the statement that makes it.
    tables: dict[str, str]
    contents: bytes
    extensions: list[Any]
    variables: list[Any]

    @staticmethod
    def of(connection: Any, recovery: Recovery) -> _Session:
        tables = {quoted(name): sql for name, sql in _ask(connection, _TEMPORARY_TABLES)}
        copies = [f"create table {_COPY}.{table} as from temp.main.{table}" for table in tables]
        contents = _saved(connection, copies, recovery) if tables else b""
        (place,) = _ask(connection, "select current_database(), current_schema()")
        settings = dict(_ask(connection, _SETTINGS))
        return _Session(
            settings,
            ".".join(map(quoted, place)),
            tables,
            contents,
            _ask(connection, _EXTENSIONS),
            _ask(connection, _VARIABLES),
        )


def _connect(instance: _Instance, session: _Session) -> Any:
    made = instance.connect()
    _load_extensions(made, session.extensions)
    made.execute(f"use {session.place}")
    copies = [f"insert into temp.main.{table} from {_COPY}.{table}" for table in session.tables]
    _load(made, session.contents, [*session.tables.values(), *copies])
    for name, value, kind in session.variables:
        made.execute(f"set variable {quoted(name)} = cast(? as {kind})", [value])
    for name, value in session.settings.items() - set(_ask(made, _SETTINGS)):
        if not name.startswith(_NOT_SETTINGS):
            with suppress_and_log():  # it may belong to an extension that is not loaded
                made.execute(f"set {quoted(name)} = {_literal(value)}")
    _drop_result(made)
    return made


def _renew_threads(connection: Any) -> None:
    """Reading a file would wait for the lost ones for ever. A new number of them replaces all."""
    with contextlib.closing(connection.cursor()) as cursor:
        settings = dict(_ask(cursor, _SETTINGS))
        for name in sorted(settings.keys() & {"threads", "async_threads"}):
            for count in (1 if name == "threads" else 0, settings[name]):
                cursor.execute(f"set {name} = {int(count)}; select 1")


def _drop_result(connection: Any) -> None:
    """Or a fetch that was meant for the user's last query would quietly get the end of ours."""
    with contextlib.suppress(sys.modules["duckdb"].Error):
        if not _is_in_transaction(connection):  # which an error would abort
            connection.execute("from nbcancel_has_no_such_table")


def _unless_stuck(ask: Callable[[Any], Any], connection: Any) -> Any:
    """A thread that is stuck, or gone, may be in the middle of a query."""
    with suppress_and_log():
        return run_with_timeout(_ANSWER_SECONDS, ask, connection)
    return None


class _Default:
    """Pickles as the call that makes a connection the default one."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def __reduce__(self) -> Any:
        return _set_default, (self._connection,)


def _set_default(connection: Any) -> None:
    sys.modules["duckdb"].set_default_connection(connection)


def _default() -> Any:
    default = sys.modules["duckdb"].default_connection
    return default() if callable(default) else default


def _closed() -> Any:
    (made := __import__("duckdb").connect()).close()
    return made


def _ask(connection: Any, query: str) -> list[Any]:
    return list(connection.execute(query).fetchall())


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _saved(connection: Any, statements: list[str], recovery: Recovery) -> bytes:
    """The file of a new database, which the statements fill."""
    if recovery.is_forecast:
        return b""
    with tempfile.TemporaryDirectory() as folder:
        _with_copy(connection, path := Path(folder, "copy"), statements)
        return path.read_bytes()


def _load(connection: Any, contents: bytes, statements: list[str]) -> None:
    if contents:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "copy")).write_bytes(contents)
            _with_copy(connection, path, statements)


def _with_copy(connection: Any, path: Path, statements: list[str]) -> None:
    connection.execute(f"attach {_literal(str(path))} as {_COPY} (read_write)")
    try:
        for statement in statements:
            connection.execute(statement)
    finally:
        connection.execute(f"detach {_COPY}")


def _connections() -> list[Any]:
    """Before version 2 the collector does not track them, so they are found by what holds them."""
    if not (kinds := imported(_CONNECTION)):
        return []
    held = {id(each): each for each in gc.get_referents(*gc.get_objects()) if type(each) in kinds}
    return list(filter(_is_open, (held | {id(_default()): _default()}).values()))


def _cut(recovery: Recovery) -> list[Any]:
    paths = {each.main_file for each in recovery.cut.values() if each.is_file and each.before}
    return [each for each in (_connections() if paths else ()) if paths & _paths(each)]


def _paths(connection: Any) -> set[str]:
    with contextlib.closing(connection.cursor()) as cursor:
        return {os.path.realpath(path) for _, path, _ in _ask(cursor, _DATABASES) if path}


def _is_open(connection: Any) -> bool:
    with contextlib.suppress(sys.modules["duckdb"].ConnectionException):
        connection.cursor().close()  # a query would drop the result that waits to be fetched
        return True
    return False


def _is_in_transaction(connection: Any) -> bool:
    query = "select txid_current()"
    return bool(_ask(connection, query) == _ask(connection, query))


def _can_be_made_again(connection: Any) -> bool:
    def ask(connection: Any) -> bool:
        has_only_files = all(path for _, path, _ in _ask(connection, _DATABASES))
        return has_only_files and not _is_in_transaction(connection)

    return bool(_unless_stuck(ask, connection))


def _sessions_own(connection: Any) -> list[str]:
    with contextlib.closing(sys.modules["duckdb"].connect()) as new:
        _load_extensions(new, _ask(connection, _EXTENSIONS))
        own = set(_ask(connection, _SESSIONS_OWN)) - set(_ask(new, _SESSIONS_OWN))
    _drop_result(connection)
    return sorted(name for (name,) in own)


def _load_extensions(connection: Any, rows: list[Any]) -> None:
    for (name,) in set(rows) - set(_ask(connection, _EXTENSIONS)):
        with suppress_and_log():
            connection.load_extension(name)


def _holds_anything(connection: Any) -> bool:
    made = "select 1 from duckdb_tables() union all select 1 from duckdb_views() where not internal"
    holds = _ask(connection, made) or len(_ask(connection, _DATABASES)) > 1
    _drop_result(connection)
    return bool(holds)


def _share_instance(one: Any, other: Any) -> bool:
    with contextlib.closing(one.cursor()) as marker, contextlib.closing(other.cursor()) as looker:
        marker.execute(f"attach ':memory:' as {_MARKER} (read_write)")
        try:
            return any(name == _MARKER for name, _, _ in _ask(looker, _DATABASES))
        finally:
            marker.execute(f"detach {_MARKER}")
