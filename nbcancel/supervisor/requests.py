"""The requests that the kernel has not finished, and that must not be lost with it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from .messages import Message


@dataclass(eq=False)
class Request:
    """One request, and what has come back for it."""

    channel: str
    message: Message
    is_sent: bool = False
    is_busy: bool = False
    is_idle: bool = False
    is_answered: bool = False

    @property
    def wants_answer(self) -> bool:
        return self.message.kind.endswith("_request") and not self.is_answered

    @property
    def is_cell(self) -> bool:
        return self.message.kind == "execute_request"

    @property
    def subshell(self) -> object:
        return self.message.header.get("subshell_id")


class Requests:
    """The unfinished requests by id, oldest first."""

    def __init__(self) -> None:
        self.by_id: dict[str, Request] = {}

    def add(self, channel: str, message: Message, *, is_sent: bool) -> None:
        self.by_id[message.id] = Request(channel, message, is_sent)

    def on(self, channel: str) -> list[Request]:
        return [request for request in self.by_id.values() if request.channel == channel]

    @property
    def is_in_callback(self) -> bool:
        """Whether the main shell is busy with a widget's message, and with no cell."""
        busy = [r for r in self.on("shell") if r.is_busy and not (r.is_idle or r.subshell)]
        return bool(busy) and all(request.message.kind == "comm_msg" for request in busy)

    def note_answer(self, answer: Message) -> None:
        if request := self._parent_of(answer):
            request.is_answered = True
            self._forget_if_done(request)

    def note_status(self, status: Message) -> None:
        if not (request := self._parent_of(status)):
            return
        if status.content.get("execution_state") != "idle":
            request.is_busy = True
            return
        request.is_idle = True
        if request.is_cell:
            self._forget_messages_before(request)
        self._forget_if_done(request)

    def before(self, request: Request) -> list[Request]:
        """Those that are ahead of it in its own queue."""
        older = itertools.takewhile(lambda other: other is not request, self.by_id.values())
        queue = request.channel, request.subshell
        return [other for other in older if (other.channel, other.subshell) == queue]

    def _parent_of(self, message: Message) -> Request | None:
        return self.by_id.get(str(message.parent.get("msg_id")))

    def _forget_if_done(self, request: Request) -> None:
        if not request.wants_answer and (request.is_idle or request.channel == "control"):
            del self.by_id[request.message.id]

    def _forget_messages_before(self, cell: Request) -> None:
        """The kernel handles some comm messages, such as clicks, without a status."""
        for other in self.before(cell):
            if not other.is_cell:
                del self.by_id[other.message.id]


def input_guard_release(metadata: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """What to publish when the request with this metadata no longer waits for its ``input()``.

    JupyterLab runs no cell from a prompt until its answer, its own Stop, or a ``shutdown_reply``
    on IOPub, which it takes for nothing else. Consoles do, and only JupyterLab lists deleted cells.
    """
    is_lab = "deletedCells" in metadata
    return ("shutdown_reply", {"status": "ok", "restart": True}) if is_lab else None
