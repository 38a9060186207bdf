"""The line under a cell, for as long as the kernel cannot draw it.

If the kernel has shown its own line, those widgets are kept up to date from here. Otherwise the
supervisor opens widgets of its own, which give way to the kernel's should it ever draw again.
Invariant: nothing of them is left once the cell has ended.
"""

from __future__ import annotations

import html
import os
import time
from typing import Any

from nbcancel._util import suppress_and_log

from .messages import Message
from .output_area import OutputArea
from .protocol import Look
from .relay import Relay

CANCEL, STOPPING, FORCE = "Cancel", "Stopping…", "Force stop"
_MODULE = "@jupyter-widgets/controls"
_VIEW = "application/vnd.jupyter.widget-view+json"
# Our own messages are small, and reading an image's would slow it.
_LARGEST_READ = 32 * 1024
_UNREAD: dict[str, Any] = {"name": "", "text": "", "data": {}}


class Line:
    """That line, for the request with this header."""

    def __init__(self, relay: Relay, header: dict[str, Any]) -> None:
        #: The comms of the buttons that cancel the cell, and what each says.
        self.buttons: dict[str, str] = {}
        self._relay, self._header = relay, header
        self._area = OutputArea(header, self._send)
        self._own: list[str] = []
        self._text = self._markup = ""
        self._shown_at = 0.0

    def add_button(self, comm_id: str) -> None:
        self.buttons[comm_id] = CANCEL

    def takes(self, message: Message) -> bool:
        """Follow the kernel's output. True if this message must not be passed on."""
        content = message.content if message.content_size < _LARGEST_READ else _UNREAD
        with suppress_and_log():  # a library may send anything
            self._area.note(message.kind, content, message.parent)
            if message.kind == "comm_msg" and content.get("comm_id") in self.buttons:
                label = self.buttons[content["comm_id"]]
                self.buttons[content["comm_id"]] = content["data"]["state"].get(
                    "description", label
                )
            is_line = content.get("transient", {}).get("display_id") == self._area.display_id
            if message.kind == "display_data" and is_line:
                return self._give_way(content)
        return False

    def paint(self, look: Look, state: str, parts: list[str], label: str) -> None:
        """``parts`` are plain text, and ``label`` is the button's."""
        if not self._is_shown and self._area.takes_output:
            self._show_own(look)
        shape = "●" if state == "running" else "◐"
        icon = f'<i class="nbcancel-shape nbcancel-{state}" aria-hidden="true">{shape}</i>'
        words = "".join(f' <span class="nbcancel-clipped">{html.escape(p)}</span>' for p in parts)
        inside = f'<div class="nbcancel-parts"><span>{icon}{state}</span>{words}</div>'
        if (
            self._text
            and (markup := f'<div class="nbcancel-row nbcancel-frozen">{inside}</div>')
            != self._markup
        ):
            self._markup = markup
            self._change(self._text, value=markup)
        for button, old_label in self.buttons.items():
            if old_label not in (label, FORCE):
                self.buttons[button] = label
                self._change(button, description=label, button_style="danger" * (label == FORCE))

    def end(self, *, kernel_is_lost: bool = False) -> None:
        """A living kernel, or its successor, empties the line that it has drawn."""
        if self._own or (kernel_is_lost and self._shown_at):
            self._area.empty()
        self._close_own()
        self._text, self.buttons = "", {}

    @property
    def _is_shown(self) -> bool:
        return self._shown_at > self._area.cleared_at

    def _give_way(self, display: dict[str, Any]) -> bool:
        if replaces := bool(self._own) and self._is_shown:
            self._area.update(display["data"])
        self._close_own()
        self._text, self._markup = display["transient"]["text"], ""
        self._shown_at = time.monotonic()
        return replaces

    def _show_own(self, look: Look) -> None:
        self._close_own()
        sheet = self._open(look, "HTML", "nbcancel-style", value=look.style_sheet)
        self._text, self._markup = self._open(look, "HTML", "nbcancel-text"), ""
        traits = {"description": CANCEL, "tooltip": "Stop this cell", "disabled": False}
        button = self._open(look, "Button", "nbcancel-id-supervisor", **traits)
        self.add_button(button)
        children = [f"IPY_MODEL_{child}" for child in (sheet, self._text, button)]
        box = self._open(look, "Box", "nbcancel-rows nbcancel-auto", children=children)
        view = {"version_major": 2, "version_minor": 0, "model_id": box}
        self._area.display({_VIEW: view, "text/plain": ""})
        self._shown_at = time.monotonic()

    def _open(self, look: Look, kind: str, classes: str, **state: object) -> str:
        for role in ("model", "view"):
            state[f"_{role}_module"], state[f"_{role}_module_version"] = (
                _MODULE,
                look.module_version,
            )
            state[f"_{role}_name"] = kind + role.title()
        data = {"state": {**state, "_dom_classes": classes.split()}, "buffer_paths": []}
        comm_id = os.urandom(16).hex()
        content = {"comm_id": comm_id, "target_name": "jupyter.widget", "data": data}
        self._relay.publish("comm_open", content, self._header, {"version": look.protocol_version})
        self._own.append(comm_id)
        return comm_id

    def _change(self, comm_id: str, **state: object) -> None:
        data = {"method": "update", "state": state, "buffer_paths": []}
        self._send("comm_msg", {"comm_id": comm_id, "data": data})

    def _close_own(self) -> None:
        while self._own:
            self.buttons.pop(comm_id := self._own.pop(), None)
            self._send("comm_close", {"comm_id": comm_id, "data": {}})

    def _send(self, kind: str, content: object) -> None:
        self._relay.publish(kind, content, self._header)
