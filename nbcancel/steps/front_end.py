"""What is known of the front end: whether it is VS Code, and which requests are its own queries.

VS Code drops every press of Stop while one is pending, and after 10 s offers a restart that loses
everything. Its signs are those of microsoft/vscode-jupyter. A JupyterLab that was started from its
terminal has none of them, and says itself which cell it runs.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Mapping
from typing import Any

from nbcancel._util import Participant, Recovery, Stage, participants

# What it calls the connection file of a kernel that it starts without a Jupyter server.
_OWN_CONNECTION_FILE = re.compile(r"\bkernel-v(2-\d+\w{12}|3[0-9a-f]{40})\.json")
_CELL_ID_SCHEMES = ("vscode-notebook-cell:", "vscode-interactive")
_NOTEBOOK_VARIABLE = "__vsc_ipynb_file__"
_KERNEL_SETTING = "PYDEVD_IPYTHON_COMPATIBLE_DEBUGGING"


class FrontEnd(Participant):
    """A process has one, ``front_end``, which outlasts a reload of the extension and a recovery."""

    stage = Stage.PLUMBING
    #: The seconds from VS Code's Stop to the force. Of its 10, that leaves 3 for the recovery.
    force_after = 7.0

    def __init__(self) -> None:
        self._has_sign = self._has_own_file = False
        # A server's kernel may have several front ends in turn.
        self._sent_last_cell: bool | None = None
        # The last report on a force or a crash, and the page that had run that cell.
        self._report = "", ""
        participants.add(self)

    @property
    def is_vs_code(self) -> bool:
        sent = self._sent_last_cell
        return self._has_own_file or (self._has_sign if sent is None else sent)

    @property
    def signals_descendants(self) -> bool:
        """Whether Stop is a SIGINT for each descendant of the first pid. A server's is not."""
        return self._has_own_file or (self.is_vs_code and "JPY_SESSION_NAME" not in os.environ)

    def note_kernel(self, arguments: list[str], variables: Container[str]) -> None:
        self._has_own_file |= any(map(_OWN_CONNECTION_FILE.search, arguments))
        is_below_it = any(name.startswith("VSCODE_") for name in os.environ)
        self._has_sign |= is_below_it and _KERNEL_SETTING in os.environ
        self._has_sign |= _NOTEBOOK_VARIABLE in variables

    def note_request(self, request: Mapping[str, Any], variables: Container[str]) -> None:
        self._has_sign |= _NOTEBOOK_VARIABLE in variables
        if cell_id := _cell_id(request):
            self._sent_last_cell = cell_id.startswith(_CELL_ID_SCHEMES)

    def note_report(self, request: Mapping[str, Any], text: str) -> None:
        self._report = text, _page(request)

    def take_missed_report(self, request: Mapping[str, Any]) -> str:
        """For the next cell. A page that is reloaded in mid-cell gets no more of its output."""
        (text, page), self._report = self._report, ("", "")
        is_missed = text and page != _page(request)
        return f"in case this page has missed it: {text}" if is_missed else ""

    def before_recovery(self, recovery: Recovery) -> None:
        recovery.carried["front_end"] = vars(self).copy()

    def after_recovery(self, recovery: Recovery) -> None:
        vars(self).update(recovery.carried.get("front_end", {}))


def is_query(request: Mapping[str, Any]) -> bool:
    """Whether an execute request is the front end's own, such as that of a variable view."""
    content = request.get("content", {})
    is_off_the_record = not content.get("store_history", True) and not _cell_id(request)
    return bool(content.get("silent") or is_off_the_record)


def _page(request: Mapping[str, Any]) -> str:
    return str(request.get("header", {}).get("session"))


def _cell_id(request: Mapping[str, Any]) -> str:
    return str((request.get("metadata") or {}).get("cellId") or "")


front_end = FrontEnd()
