"""SQLAlchemy's engines after a recovery. Its private names that this takes are here."""

from __future__ import annotations

import inspect
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbcancel._util import Loss, Participant, Recovery, Stage, suppress_and_log
from nbcancel.recovery.restore.live_objects import find, imported
from nbcancel.recovery.restore.streams import number_of

_ENGINE = "sqlalchemy.engine:Engine"
_RECORD = "sqlalchemy.pool.base:_ConnectionRecord"


class Engines(Participant):
    """Takes the connections out of their pools that a rollback has closed or cut off."""

    stage = Stage.FILES

    def losses(self, recovery: Recovery) -> list[Loss]:
        recovery.explained |= {number_of(each.dbapi_connection) for each in _idle(recovery)}
        return []

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        return dict.fromkeys(imported(_ENGINE), _reduce)

    def after_recovery(self, recovery: Recovery) -> None:
        # Not every driver shows its socket, and connecting again costs little.
        has_lost_sockets = any(not each.is_on_disk for each in recovery.cut.values())
        for record in [] if recovery.restarts else _idle(recovery):
            with suppress_and_log():
                connection = record.dbapi_connection
                if type(connection).__module__.startswith(("sqlite3", "duckdb")):
                    is_lost = not _answers(connection)
                elif (number := number_of(connection)) >= 0:
                    is_lost = number in recovery.cut
                else:
                    is_lost = has_lost_sockets
                if is_lost:
                    record.dbapi_connection = None


def _idle(recovery: Recovery) -> list[Any]:
    records = (each for each in find(recovery, _RECORD) if each.dbapi_connection is not None)
    return [each for each in records if each.fairy_ref is None]


def _answers(connection: Any) -> bool:
    try:
        connection.cursor().close()
    except Exception as error:
        return "thread" in str(error)  # it is another's, and so not closed
    return True


def _reduce(engine: Any) -> Any:
    if type(given := engine.pool._creator) is _GivenConnection:
        return _engine, (engine.url, given.options, given.connection)
    pool, made = engine.pool, inspect.getclosurevars(engine.pool._creator).nonlocals
    events = [*engine.dispatch._event_descriptors, *pool.dispatch._event_descriptors]
    homes = {str(getattr(listener, "__module__", "")) for event in events for listener in event}
    is_plain = all(home.startswith(("sqlalchemy.", "nbcancel.")) for home in homes)
    if not is_plain or "cparams" not in made or type(engine) is not imported(_ENGINE)[0]:
        raise pickle.PicklingError("it has listeners or a creator of its own: create it again")
    options = {
        "connect_args": dict(made["cparams"]),
        "poolclass": type(pool),
        "echo": engine.echo,
        "execution_options": dict(engine.get_execution_options()),
        "pool_pre_ping": pool._pre_ping,
        "pool_recycle": pool._recycle,
    }
    if level := engine.dialect._on_connect_isolation_level:
        options["isolation_level"] = level
    if hasattr(pool, "_max_overflow"):
        options |= {"pool_size": pool.size(), "max_overflow": pool._max_overflow}
    in_memory = None
    if engine.url.database in (None, "", ":memory:") and engine.name in ("sqlite", "duckdb"):
        records = getattr(pool, "_all_conns", None) or filter(None, [vars(pool).get("connection")])
        in_memory = next((each.dbapi_connection for each in records), None)
    return _engine, (engine.url, options, in_memory)


@dataclass
class _GivenConnection:
    """The creator of an engine whose database in memory has come through a restart."""

    options: dict[str, Any]
    connection: Any

    def __call__(self) -> Any:
        return self.connection


def _engine(url: Any, options: dict[str, Any], in_memory: Any) -> Any:
    __import__("sqlalchemy")
    first = {"creator": _GivenConnection(options, in_memory)} if in_memory is not None else {}
    return sys.modules["sqlalchemy"].create_engine(url, **options, **first)
