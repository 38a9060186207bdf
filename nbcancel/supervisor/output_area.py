"""Follows what the front end does with a cell's output, so that we can add to it without harm.

The line under a cell is drawn by the kernel, and by the supervisor while the kernel cannot. Each
of them follows the cell's messages with one of these.
"""

from __future__ import annotations

import html
import time
from collections.abc import Callable
from typing import Any

from . import stand_in

#: When a running cell gets its line.
LINE_SECONDS = 1.0
_OUTPUTS = {"stream", "display_data", "execute_result", "error"}
_LONGEST_BAR = 2000
_ADVICE_STYLE = "border-left:3px solid #f57c00;padding:4px 10px;max-width:62em;white-space:pre-wrap"
# An output cannot be removed, and nbconvert warns of one that has no data.
_BLANK = {"text/plain": ""}

Send = Callable[[str, Any], object]


def _content(data: dict[str, Any], display_id: str, **transient: str) -> dict[str, Any]:
    return {"data": data, "metadata": {}, "transient": {**transient, "display_id": display_id}}


class ShownAdvice:
    """What one ``speaker`` advises under a cell. It is a display, as a print cannot be undone."""

    def __init__(self, header: dict[str, Any], speaker: str) -> None:
        self._display_id = f"nbcancel-advice-{speaker}-{header.get('msg_id')}"
        self._text: str | None = None

    def show(self, text: str, send: Send) -> None:
        if text == (self._text or ""):
            return
        kind = "display_data" if self._text is None else "update_display_data"
        self._text = text
        markup = f'<div class="nbcancel-advice" style="{_ADVICE_STYLE}">{html.escape(text)}</div>'
        data = {"text/plain": text, "text/html": markup} if text else _BLANK
        send(kind, _content(data, self._display_id))

    def empty(self, send: Send) -> None:
        """Blank it, whichever process has shown it."""
        send("update_display_data", _content(_BLANK, self._display_id))


class OutputArea:
    """The output area of the request with this header. ``send(kind, content)`` adds to it."""

    def __init__(self, header: dict[str, Any], send: Send) -> None:
        self.header = header
        self.display_id = f"nbcancel-{header.get('msg_id')}"
        self._stand_in_id = f"nbcancel-stand-in-{header.get('msg_id')}"
        #: When the cell last cleared its output.
        self.cleared_at = 0.0
        self._send = send
        self._clears_on_next_output = False
        self._capturing: set[str] = set()
        self._last_line = "", ""

    @property
    def takes_output(self) -> bool:
        """Not if that would set off the cell's ``clear_output``, or land in an Output widget."""
        return not (self._clears_on_next_output or self._capturing)

    def display(self, data: dict[str, Any], **transient: str) -> None:
        """Show ``data``, and move a text progress bar below it, or a stale copy would stay."""
        name, line = self._last_line
        if is_bar := "\r" in line:
            width = max(map(len, line.split("\r")))
            self._send("stream", {"name": name, "text": "\r" + " " * width + "\b" * width})
        self._send("display_data", _content(stand_in.FOR_LINE, self._stand_in_id))
        self._send("display_data", _content(data, self.display_id, **transient))
        if is_bar:
            self._send("stream", {"name": name, "text": "\r" + line})

    def update(self, data: dict[str, Any]) -> None:
        self._send("update_display_data", _content(data, self.display_id))

    def empty(self) -> None:
        for display_id in (self._stand_in_id, self.display_id):
            self._send("update_display_data", _content(_BLANK, display_id))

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
