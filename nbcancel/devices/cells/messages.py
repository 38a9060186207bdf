"""What the kernel and a worker say to each other about a cell."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

# Found by name, in the worker, so that the kernel need not import the worker's shell.
_RUNNER = "nbcancel.devices.cells.runner"


@dataclass
class CellRequest:
    """A cell to run, with the variables that it may use."""

    #: Python, after IPython has rewritten magics and shell commands.
    source: str
    filename: str
    variables: Any
    #: Which of the last statements show their value, as in ``ast_node_interactivity``.
    interactivity: str
    #: False when a spare worker replays a ``--setup`` cell only for its effects.
    wants_variables: bool


@dataclass
class CellReply:
    """What the cell changed, and its packed error if it raised one."""

    variables: Any
    error: Any
    #: The variables that stay in the worker only because the kernel has no memory for them.
    too_large: tuple[str, ...] = ()


@dataclass
class Display:
    data: dict[str, Any]
    metadata: dict[str, Any] | None
    transient: dict[str, Any] | None
    update: bool


@dataclass
class Result:
    """The value of the last expression, formatted."""

    data: dict[str, Any]
    metadata: dict[str, Any]


@dataclass
class Clear:
    wait: bool


@dataclass
class Prompt:
    """Answered with the text, or with the exception to raise."""

    text: str
    secret: bool


@dataclass
class VariableQuestion:
    """The worker asks for more of the notebook's variables."""

    question: Any


def run_cell(request: CellRequest) -> Any:
    """The function of a cell's job. It returns a ``CellReply``."""
    return importlib.import_module(_RUNNER).run(request)


def leave_large_values() -> Any:
    """The last cell's reply again, for a kernel that had no memory for it."""
    return importlib.import_module(_RUNNER).reply_without_large_values()
