"""SQLAlchemy: keeps a connection open whose driver has come through a cancel in good order.

SQLAlchemy closes a connection on any ``KeyboardInterrupt``. With it would go temporary tables, and
the whole of an in-memory database.
"""

from __future__ import annotations

from typing import Any

from sqlalchemy import event
from sqlalchemy.engine import Engine

from nbcancel.adapters.registry import Adapter
from nbcancel.cancel import Cancelled

_ALWAYS_IN_ORDER = {"pysqlite", "duckdb_engine"}


class SQLAlchemyAdapter(Adapter):
    """Listens to every engine's errors."""

    def install(self) -> None:
        event.listen(Engine, "handle_error", _keep_connection)

    def uninstall(self) -> None:
        if event.contains(Engine, "handle_error", _keep_connection):
            event.remove(Engine, "handle_error", _keep_connection)


def _keep_connection(context: Any) -> None:
    connection = context.connection
    if not isinstance(context.original_exception, Cancelled) or connection is None:
        return
    if connection.closed or connection.invalidated:
        return
    driver = connection.dialect.driver
    if driver == "psycopg":
        status = connection.connection.driver_connection.info.transaction_status
        if status.name not in ("ACTIVE", "UNKNOWN"):
            context.is_disconnect = False
    elif driver in _ALWAYS_IN_ORDER:
        context.is_disconnect = False
