"""Finds the live objects that a recovery must act on, wherever the user keeps them."""

from __future__ import annotations

import gc
import io
import logging
import socket
import subprocess
import sys
from concurrent.futures import Executor, Future
from typing import Any

from nbcancel._util import Recovery

SHELVES = {"shelve": "Shelf", "dbm.dumb": "_Database"}
GENERATORS = {"numpy.random": "BitGenerator"}
_MULTIPROCESSING = {
    "multiprocessing.pool": "Pool",
    "multiprocessing.process": "BaseProcess",
    "multiprocessing.queues": "Queue",
    "multiprocessing.connection": "Connection",
}


def instances(*kinds: Any) -> list[Any]:
    """The live objects of these kinds. No attribute is read, as proxies act on that."""
    matches: dict[type, bool] = {}
    return [
        candidate
        for candidate in gc.get_objects()
        if matches.get(kind := type(candidate))
        or (kind not in matches and matches.setdefault(kind, issubclass(kind, kinds)))
    ]


def imported(classes: dict[str, str]) -> list[type]:
    """Those of the classes, each named under its module, that have been imported."""
    found = (getattr(sys.modules.get(home), name, None) for home, name in classes.items())
    return [kind for kind in found if kind]


def pool_kinds() -> list[type]:
    return [Executor, Future, subprocess.Popen, *imported(_MULTIPROCESSING)]


def to_mend(recovery: Recovery) -> list[Any]:
    """The files, databases and pools of a rollback. The search is slow, so it is made once."""
    if recovery.objects is None:
        streams = io.IOBase.__base__, socket.socket, logging.FileHandler
        databases = imported({**SHELVES, "sqlite3": "Connection"})
        recovery.objects = instances(*streams, *databases, *imported(GENERATORS), *pool_kinds())
    return recovery.objects


def of_kind(objects: list[Any], *kinds: type) -> list[Any]:
    return [candidate for candidate in objects if issubclass(type(candidate), kinds)]
