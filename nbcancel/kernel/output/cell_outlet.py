"""Sends output to one particular cell, from any thread, also after that cell has ended."""

from __future__ import annotations

import sys
from typing import Any

from ipykernel.iostream import OutStream
from ipykernel.jsonutil import encode_images, json_clean
from ipykernel.zmqshell import ZMQDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

from nbcancel.steps import Outlet, Stream
from nbcancel.supervisor.output_area import ShownAdvice


def publish(kernel: Any, kind: str, content: object, parent: Any, buffers: Any = None) -> None:
    """Send a message to the front ends, which file it under ``parent``: a request or its header."""
    kernel.session.send(kernel.iopub_socket, kind, content, parent, kind.encode(), buffers)


class CellOutlet(Outlet):
    """The outlet of the cell that is running when it is made."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.cell_is_running = True
        self._shell = shell
        self._kernel: Any = getattr(shell, "kernel", None)
        request = self._kernel.get_parent("shell") if self._kernel else {}
        self._header = request.get("header")
        self.has_buttons = bool(self._header)
        self._advice: dict[object, str] = {}
        self._shown_advice = ShownAdvice(self._header or {}, "kernel")

    def write(self, stream: Stream, text: str) -> None:
        if self._is_redirected(getattr(sys, stream), OutStream):
            super().write(stream, text)
        else:
            self._send("stream", {"name": stream, "text": text})

    def say(self, text: str, stream: Stream = "stderr") -> None:
        """``%%capture`` is for the cell's own output, and must not hide a warning of ours."""
        if self._header:
            self._send("stream", {"name": stream, "text": text})
        else:
            self.write(stream, text)

    def mention(self, text: str) -> None:
        if self._header:
            self.display({"text/plain": text})
        else:
            super().mention(text)

    def advise(self, key: object, text: str) -> None:
        if not self._header:
            return super().advise(key, text)
        self._advice[key] = text and f"nbcancel: {text}"
        if not text:
            del self._advice[key]
        self._shown_advice.show("\n".join(self._advice.values()), self._send)

    def display(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        transient: dict[str, Any] | None = None,
        update: bool = False,
    ) -> None:
        publisher = self._shell.display_pub
        if self._is_redirected(publisher, ZMQDisplayPublisher):
            publisher.publish(data, metadata, transient=transient, update=update)
            return
        content = {"data": encode_images(data), "metadata": metadata or {}}
        kind = "update_display_data" if update else "display_data"
        self._send(kind, json_clean({**content, "transient": transient or {}}))

    def result(self, data: dict[str, Any], metadata: dict[str, Any], number: int) -> None:
        """Show the value of the cell's last expression."""
        if not self._header:
            hook = self._shell.displayhook
            hook.write_output_prompt()
            hook.write_format_data(data, metadata)
        elif self._is_redirected(self._shell.display_pub, ZMQDisplayPublisher):
            self.display(data, metadata)
        else:
            content = {"data": encode_images(data), "metadata": metadata, "execution_count": number}
            self._send("execute_result", json_clean(content))

    def clear(self, wait: bool) -> None:
        if self._is_redirected(self._shell.display_pub, ZMQDisplayPublisher):
            self._shell.display_pub.clear_output(wait)
        else:
            self._send("clear_output", {"wait": wait})

    def _is_redirected(self, sink: object, kernels_own: type) -> bool:
        """In a terminal, or under ``%%capture`` and ``redirect_stdout``."""
        return not self._header or (self.cell_is_running and not isinstance(sink, kernels_own))

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        if self.cell_is_running:  # keep the order with what the cell itself has printed
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, OutStream):
                    stream.flush()
        publish(self._kernel, kind, content, self._header)
