"""IPython input transformers for ``%%step`` and ``%%timeout``.

A cell magic gets its body as text, where ``await`` would not work and line numbers would be off
by one. So ``%%timeout`` is rewritten into a call that sets the deadline of the cell's own step.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbcancel.cancel import call_interruptibly

_OUR_MAGIC = re.compile(r"%%(step|timeout)(\s|$)")
_MAGIC_LINE = re.compile(r"%%timeout(?:\s+(.*?))?\s*")
BODY_SET_ASIDE = "pass  # the body follows as plain code"


def move_comments_down(lines: list[str]) -> list[str]:
    """Let comments stand above our magics, where IPython would find none. Line numbers stay."""
    for index, line in enumerate(lines):
        if _OUR_MAGIC.match(line):
            return [line, *lines[:index], *lines[index + 1 :]]
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines


def rewrite_timeout(lines: list[str]) -> list[str]:
    """Keep a ``%%timeout`` cell a plain cell."""
    match = _MAGIC_LINE.fullmatch(lines[0]) if lines else None
    first_of_body = next((line for line in lines[1:] if line.strip()), "")
    if not match or not first_of_body or first_of_body.startswith(("%%", " ", "\t")):
        return lines
    call = f"get_ipython().run_cell_magic('timeout', {match[1] or ''!r}, {BODY_SET_ASIDE!r})\n"
    return [call, *lines[1:]]


def take_first_line(body: str) -> tuple[str, str | None]:
    """Another magic's body with its leading ``%%timeout`` line blanked, and that line's text."""
    first, newline, rest = body.partition("\n")
    match = _MAGIC_LINE.fullmatch(first)
    return (newline + rest, match[1] or "") if match else (body, None)


def run_body(shell: InteractiveShell, body: str) -> Any:
    """Run a body that could not be rewritten, such as another cell magic. Gives its last value."""
    source = shell.transform_cell(body)
    filename = shell.compile.cache(source, shell.execution_count, raw_code=body)
    tree = ast.parse(source, filename)
    pieces: list[tuple[Any, str]] = [(tree, "exec")]
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        tree.body.pop()
        pieces.append((ast.Expression(last.value), "eval"))
    value = None
    for node, mode in pieces:
        code = compile(node, filename, mode, dont_inherit=True)
        value = call_interruptibly(eval, code, shell.user_global_ns, shell.user_ns)
    return value
