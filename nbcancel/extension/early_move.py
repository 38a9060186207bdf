"""Leaves the first process as the extension loads, on Windows, where that can never be emptied.

Jupyter watches it, so it must outlast every restart, with whatever it holds. The kernel therefore
moves out before it holds anything, if the move changes nothing for the user.
"""

from __future__ import annotations

import ast
import sys
from typing import Any

from nbcancel._util import debug
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.kernel import hidden_references
from nbcancel.recovery import reports
from nbcancel.recovery.coordinator import Coordinator
from nbcancel.recovery.restart import fresh_process

from .remainder import rest_of_cell

# More would make loading slow, and be held twice.
_MOST_BYTES = 32 * 2**20
_MAGICS_OF_A_PREAMBLE = ("load_ext", "reload_ext", "autoreload", "pip", "conda")


def try_to_move(coordinator: Coordinator, shell: Any, *, in_cell: bool) -> None:
    """It returns only if the kernel stays where it is."""
    if not fresh_process.would_keep_memory():
        return
    try:
        remainder = rest_of_cell(shell, "load_ext") if in_cell else ""
        if remainder is None:
            raise reports.CannotRestart("%load_ext was not on a line of its own")
        _check(coordinator, shell, remainder)
        restart = coordinator.prepare_restart(is_reset=True, in_cell=in_cell)
    except reports.CannotRestart as why:
        debug("staying in the first process, as %s", why)
        print(reports.stays_in_first_process(str(why)), file=sys.stderr)
        return
    restart.state.remainder = remainder
    coordinator.leave(restart, in_cell=in_cell)


def _check(coordinator: Coordinator, shell: Any, remainder: str) -> None:
    if runtimes := live_runtimes():
        raise reports.CannotRestart(f"{runtimes[0]} was in use")
    if hidden_references.has_outputs(shell):
        raise reports.CannotRestart("cells had shown results")
    *earlier, last = shell.history_manager.input_hist_parsed
    if not all(map(_is_preamble, (*earlier, last.rstrip().removesuffix(remainder.strip())))):
        raise reports.CannotRestart("other code had run")
    forecast = coordinator.foresee()
    if forecast.losses or forecast.size > _MOST_BYTES:
        what = "; ".join(forecast.losses) or "large variables"
        raise reports.CannotRestart(f"the notebook had {what}")


def _is_preamble(source: str) -> bool:
    """Other code may have left what no restart sees, such as a handler for the exit."""
    try:
        return all(map(_is_part_of_preamble, ast.parse(source).body))
    except SyntaxError:
        return False


def _is_part_of_preamble(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Assign([ast.Name()], ast.Constant()):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(magic), *_])):
            return magic in _MAGICS_OF_A_PREAMBLE
        case ast.Expr(ast.Call(function)):
            return ast.unparse(function) == "get_ipython().system"
    return False
