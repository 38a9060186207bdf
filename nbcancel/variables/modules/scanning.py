"""Reads from source code what it imports, and which attributes it assigns."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from .paths import Path

#: At the end of a path, it stands for an attribute whose name is computed.
ANY = "*"


@dataclass
class Scan:
    """What some code imports, assigns and calls."""

    #: For each name that an import binds: the module, and the name in it if it is a ``from``.
    imports: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)
    #: Each starts with a variable's name.
    assigned: set[Path] = field(default_factory=set)
    called: set[Path] = field(default_factory=set)


def scan(source: str | bytes, to_python: Callable[[str], str] | None = None) -> Scan:
    """``to_python`` rewrites magics, so that the body of a cell magic is read too."""
    found, pending = Scan(), [source]
    while pending:
        try:
            with warnings.catch_warnings(action="ignore"):  # they were given when it first ran
                text = pending.pop()
                tree = ast.parse(to_python(text) if to_python and type(text) is str else text)
        except (SyntaxError, ValueError, RecursionError):
            continue
        for node in ast.walk(tree):
            _scan_node(node, found)
            match node:
                case ast.Call(ast.Attribute(attr="run_cell_magic"), [*_, ast.Constant(str(body))]):
                    pending += [body] if to_python else []
    return found


def _scan_node(node: ast.AST, found: Scan) -> None:
    match node:
        case ast.Import(names):
            for alias in names:
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                found.imports[alias.asname or bound] = bound, None
                found.modules.add(alias.name)
        case ast.ImportFrom(str(module), names, 0):
            found.imports.update({a.asname or a.name: (module, a.name) for a in names})
            found.modules.add(module)
        case ast.Attribute(ctx=use) | ast.Subscript(ctx=use) if not isinstance(use, ast.Load):
            if path := _path(node):
                found.assigned.add(path)
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, name, *_]):
            if path := _path(owner):
                found.assigned.add((*path, str(name.value) if type(name) is ast.Constant else ANY))
        case ast.Call(function):
            if path := _path(function):
                found.called.add(path)


def _path(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if path := _path(owner):
            return (*path, name)
        case ast.Subscript(owner, ast.Constant(str(key))) if path := _path(owner):
            return (*path, (key,))
    return None
