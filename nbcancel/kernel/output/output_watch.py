"""Shows an ``OutputArea`` each message that the kernel sends."""

from __future__ import annotations

import functools
from typing import Any

from nbcancel._util import Patches, debug, describe_error
from nbcancel.supervisor.output_area import OutputArea

from .cell_outlet import publish


def area_of(kernel: Any, header: dict[str, Any]) -> OutputArea:
    return OutputArea(header, functools.partial(publish, kernel, parent=header))


class OutputWatch:
    """Feeds ``area``, until ``patches`` are undone."""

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


def _parts(
    stream: object, msg_or_type: Any, content: Any = None, parent: Any = None, *_: Any, **__: Any
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    if isinstance(msg_or_type, str):
        return msg_or_type, content, (parent or {}).get("header", parent or {})
    return msg_or_type["msg_type"], msg_or_type["content"], msg_or_type["parent_header"]
