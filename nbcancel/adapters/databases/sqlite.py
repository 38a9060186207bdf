"""sqlite3: interrupts the connection that a cancelled thread is blocked on.

No call is wrapped, so statements cost what they always did, and connections of any age are covered.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import re
import sqlite3
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import BuiltinMethodType
from weakref import WeakKeyDictionary

from nbcancel.adapters.native_calls.blocked_calls import (
    Stall,
    StallAdapter,
    note,
    owed_here,
    quietly,
    scopes_here,
    swallowed_here,
)
from nbcancel.cancel import Cancelled, Scope

_PATIENCE = 0.005
# Interrupting a write loses the whole transaction, so a short statement in one may finish.
_PATIENCE_IN_TRANSACTION = 0.05

# Newer ones may answer `in_transaction` only after the statement, and Python waits with the GIL.
_LOCKS_TO_TELL_SINCE = (3, 47)
_WRITE = re.compile(r"\b(alter|create|delete|drop|insert|replace|update)\b", re.IGNORECASE)

_KINDS = (sqlite3.Connection, sqlite3.Cursor)
_WRAPPERS = (BuiltinMethodType, enumerate, filter, functools.partial, map, zip)
_METHODS = {
    id(method)
    for kind in _KINDS
    for name, method in vars(kind).items()
    if name.startswith(("execute", "fetch", "commit"))
}


@dataclass
class _Interrupted:
    connection: sqlite3.Connection
    was_in_transaction: bool
    running_cursors: set[int]


class SqliteAdapter(StallAdapter):
    module = "sqlite3"

    def install(self) -> None:
        self._interrupted: WeakKeyDictionary[Scope, _Interrupted] = WeakKeyDictionary()
        self.intercept(sqlite3.OperationalError, self._replace_error)
        super().install()

    def on_stall(self, stall: Stall) -> None:
        if stall.seconds < _PATIENCE:
            return
        used = stall.find(_sqlite_objects, likely=stall.calls(_METHODS))
        connections = {_connection_of(found) for found in used} - {None}
        if len(connections) != 1 or (connection := connections.pop()) is None:
            return
        with contextlib.suppress(sqlite3.ProgrammingError):  # it is closed
            in_transaction = _may_lose_transaction(connection, stall.known_operands)
            if in_transaction and stall.seconds < _PATIENCE_IN_TRANSACTION:
                return
            if stall.is_shared(connection, _connections_among):
                stall.note_once(
                    "An SQLite statement goes on, as other work is using the same connection "
                    "and would be interrupted too."
                )
            elif stall.take_turn():
                record = _Interrupted(connection, in_transaction, set(map(id, used)))
                self._interrupted[stall.scope] = record
                connection.interrupt()

    def _replace_error(self, message: str) -> Cancelled | None:
        for here in scopes_here():
            interrupted = self._interrupted.pop(here, None)
            if interrupted and message == "interrupted":
                with quietly():
                    _repair(interrupted)
        if message.startswith("user-defined") and not isinstance(sys.exception(), Cancelled):
            return owed_here() or swallowed_here()
        return owed_here()


def _may_lose_transaction(connection: sqlite3.Connection, operands: list[object]) -> bool:
    if sqlite3.sqlite_version_info < _LOCKS_TO_TELL_SINCE:
        return connection.in_transaction
    statements = [operand for operand in operands if type(operand) is str]
    return not statements or any(map(_WRITE.search, statements))


def _sqlite_objects(operands: list[object]) -> list[object]:
    """Connections and cursors, also inside bound methods and iterators such as ``enumerate``."""
    found: list[object] = []
    for _ in range(4):
        found += [operand for operand in operands if issubclass(type(operand), _KINDS)]
        wrappers = [operand for operand in operands if _is_wrapper(operand)]
        operands = gc.get_referents(*wrappers)
        if found:
            break
    return found


def _is_wrapper(operand: object) -> bool:
    kind = type(operand)
    if kind is tuple:  # as inside map and zip
        return len(operand) <= 8  # type: ignore[arg-type]
    return kind in _WRAPPERS or kind.__module__ == "itertools"


def _connection_of(found: object) -> sqlite3.Connection | None:
    if isinstance(found, sqlite3.Cursor):
        found = vars(sqlite3.Cursor)["connection"].__get__(found)
    return found if isinstance(found, sqlite3.Connection) else None


def _connections_among(operands: list[object]) -> Iterable[object]:
    return map(_connection_of, _sqlite_objects(operands))


def _repair(interrupted: _Interrupted) -> None:
    connection = interrupted.connection
    if interrupted.was_in_transaction and not connection.in_transaction:
        note(
            "SQLite rolls back the open transaction when a write is interrupted: "
            "any changes since the last commit are gone."
        )
    # SQLite goes on interrupting every statement for as long as any is unfinished.
    if _is_still_interrupted(connection) and (closed := _close_half_read_cursors(interrupted)):
        note(
            f"Closed {closed} half-read SQLite cursor{'s' * (closed > 1)} of the interrupted "
            "connection, which could not be used again otherwise."
        )


def _is_still_interrupted(connection: sqlite3.Connection) -> bool:
    try:
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            cursor.execute("select 1")
    except sqlite3.Error:
        return True
    return False


def _close_half_read_cursors(interrupted: _Interrupted) -> int:
    closed = 0
    for cursor in gc.get_referrers(interrupted.connection):
        # The running cursor is still in use by the call that this error is being made for.
        if isinstance(cursor, sqlite3.Cursor) and id(cursor) not in interrupted.running_cursors:
            try:
                sqlite3.Cursor.fetchone(cursor)  # None from a cursor that has no rows left
            except sqlite3.OperationalError:
                sqlite3.Cursor.close(cursor)  # or it would look exhausted
                closed += 1
            except sqlite3.Error:
                continue
    return closed
