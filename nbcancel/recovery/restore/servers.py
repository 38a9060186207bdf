"""``socketserver``'s servers after a rollback. Spark gets its accumulators' updates through one."""

from __future__ import annotations

import copy
import threading
from typing import Any

from nbcancel._util import Recovery, suppress_and_log

from .live_objects import find, imported
from .streams import number_of

# The JVM keeps one connection for good, and waits for an answer to each update.
_SPARKS_HANDLER = "pyspark.accumulators:UpdateRequestHandler"


def served_by(thread: threading.Thread, recovery: Recovery) -> Any:
    """The server for which the thread did nothing but ``serve_forever``, if that can go on."""
    target = vars(thread).get("_target")
    server: Any = getattr(target, "__self__", None)
    if getattr(target, "__name__", "") != "serve_forever":
        return None
    is_known = isinstance(server, (*imported("socketserver:BaseServer"),))
    return server if is_known and number_of(server.socket) not in recovery.cut else None


def unanswered(recovery: Recovery) -> list[Any]:
    """The connections whose requests the lost threads were in the middle of."""
    handlers, resumed = find(recovery, "socketserver:BaseRequestHandler"), resumable(recovery)
    requests = (vars(handler).get("request") for handler in handlers)
    return [each for each in requests if number_of(each) not in resumed]


def resumable(recovery: Recovery) -> set[int]:
    """The descriptors that ``resume`` will serve again, whatever the cell has sent over them."""
    return {number_of(handler.request) for handler in find(recovery, _SPARKS_HANDLER)} - {-1}


def resume(recovery: Recovery) -> None:
    handlers = {number_of(each.request): each for each in find(recovery, _SPARKS_HANDLER)}
    for number in resumable(recovery) - recovery.cut.keys():
        with suppress_and_log():
            old, server = handlers[number], copy.copy(handlers[number].server)
            server.auth_token = None  # the JVM has sent that already
            arguments = old.request, old.client_address, server
            threading.Thread(
                target=type(old), args=arguments, name="nbcancel-spark", daemon=True
            ).start()
