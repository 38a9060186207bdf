"""Follows what the front end does with a cell's output, so that we can add to it without harm."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from nbcancel._util import Patches, call_and_log, debug, describe_error

from .cell_outlet import publish

_OUTPUTS = {"stream", "display_data", "execute_result", "error"}
_LONGEST_BAR = 2000


class OutputArea:
    """The output area of the cell that is running when this is made."""

    def __init__(self, kernel: Any) -> None:
        request = kernel.get_parent("shell")
        self.header: dict[str, Any] = request.get("header", {})
        #: nbclient, and so nbconvert and papermill, say that there is nobody to ask.
        self.is_attended = bool(request.get("content", {}).get("allow_stdin"))
        #: When the cell last cleared its output.
        self.cleared_at = 0.0
        self._kernel = kernel
        self._send = functools.partial(publish, kernel, parent=self.header)
        self._clears_on_next_output = False
        self._capturing: set[str] = set()
        self._last_line = "", ""

    @property
    def takes_output(self) -> bool:
        """Not if that would set off the cell's ``clear_output``, or land in an Output widget."""
        return not (self._clears_on_next_output or self._capturing)

    def between_prints(self, action: Callable[[], object]) -> None:
        """Have it called soon on the thread that sends printed text, so that none cuts in."""
        self._kernel.iopub_thread.schedule(functools.partial(call_and_log, action))

    def display(self, data: dict[str, Any]) -> None:
        """Show ``data``, and move a text progress bar below it, or a stale copy would stay."""
        name, line = self._last_line
        if is_bar := "\r" in line:
            width = max(map(len, line.split("\r")))
            self._send("stream", {"name": name, "text": "\r" + " " * width + "\b" * width})
        self._send("display_data", _display(data, self.header))
        if is_bar:
            self._send("stream", {"name": name, "text": "\r" + line})

    def empty(self) -> None:
        empty_our_display(self._kernel, self.header)

    def note(self, kind: str, content: dict[str, Any], parent: dict[str, Any]) -> None:
        if kind == "comm_msg":
            self._note_capture(content)
        elif self._capturing or parent.get("msg_id") != self.header.get("msg_id"):
            return
        elif kind == "clear_output":
            self.cleared_at = time.monotonic()
            self._clears_on_next_output, self._last_line = bool(content["wait"]), ("", "")
        elif kind in _OUTPUTS:
            self._clears_on_next_output = False
            name, text = (content["name"], content["text"]) if kind == "stream" else ("", "")
            before = self._last_line[1] if name == self._last_line[0] else ""
            line = (before + text[-_LONGEST_BAR:]).rpartition("\n")[2]
            self._last_line = name, line[-_LONGEST_BAR:]

    def _note_capture(self, content: dict[str, Any]) -> None:
        state = content["data"].get("state")
        if isinstance(state, dict) and "msg_id" in state:
            is_mine = state["msg_id"] == self.header.get("msg_id")
            (self._capturing.add if is_mine else self._capturing.discard)(content["comm_id"])


class OutputWatch:
    """Shows ``area`` each message that the kernel sends, until ``patches`` are undone."""

    def __init__(self, kernel: Any, patches: Patches) -> None:
        self.area: OutputArea | None = None
        self._send = kernel.session.send
        patches.replace(kernel.session, "send", self._note_and_send)

    def _note_and_send(self, *args: Any, **kwargs: Any) -> Any:
        if area := self.area:
            try:  # a `with` is slow, and every print comes by here
                area.note(*_parts(*args, **kwargs))
            except Exception as error:  # whatever it is, it must be sent
                debug("cannot read a message: %s", describe_error(error))
        return self._send(*args, **kwargs)


def empty_our_display(kernel: Any, header: dict[str, Any]) -> None:
    """Blank it: an output cannot be removed, and nbconvert warns of one that has no data."""
    publish(kernel, "update_display_data", _display({"text/plain": ""}, header), header)


def _display(data: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    display_id = f"nbcancel-{header.get('msg_id')}"
    return {"data": data, "metadata": {}, "transient": {"display_id": display_id}}


def _parts(
    stream: object, msg_or_type: Any, content: Any = None, parent: Any = None, *_: Any, **__: Any
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    if isinstance(msg_or_type, str):
        return msg_or_type, content, (parent or {}).get("header", parent or {})
    return msg_or_type["msg_type"], msg_or_type["content"], msg_or_type["parent_header"]
