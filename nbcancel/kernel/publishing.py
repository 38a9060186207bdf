"""Sends a message to the front ends. Any thread may do so."""

from __future__ import annotations

from typing import Any


def publish(
    kernel: Any, kind: str, content: dict[str, Any], parent: Any, buffers: Any = None
) -> None:
    """``parent`` is the request, or its header, under which front ends file the message."""
    kernel.session.send(kernel.iopub_socket, kind, content, parent, kind.encode(), buffers)
