"""Judges from a library's source whether a value that changed is a setting.

Copying the wrong kind does harm: with ``_is_started = True``, the other process would never start.
A setting comes from a caller, as in ``_scale = scale``. The library's own notes are counted up,
filled in when first needed, or computed from nothing that a caller gave.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from nbcancel.variables.modules import origins

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Verdict(enum.IntEnum):
    """Whether a changed value is a setting."""

    #: The library's own business, which it sees to in each process.
    INTERNAL = 0
    #: Not safe to copy, and not safe to pass over in silence.
    UNCLEAR = 1
    SETTING = 2


def judge(name: str, modules: Iterable[str], is_plain: bool) -> Verdict:
    """For a variable, attribute or key of that name, which these modules may assign."""
    name = re.sub(r"^_[A-Za-z]\w*?(?=__)", "", name)  # as a class writes its private names
    verdicts = [verdict for module in set(modules) for verdict in _stores_in(module).get(name, ())]
    return max(verdicts, default=Verdict.SETTING if is_plain else Verdict.INTERNAL)


def literals_of(module: str) -> dict[str, Any]:
    """The values that the module's top level gives as literals, if it could ever change them."""
    found: dict[str, Any] = {}
    for statement in _tree(module, True).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for name in map(_name_of, _targets(statement)):
                with contextlib.suppress(ValueError, TypeError):
                    found[name] = ast.literal_eval(statement.value)
    return found


def assigns_globals(module: str) -> bool:
    return b" global " in _source(module)


def is_filled_by(module: str, name: str) -> bool:
    """Whether the module's own code adds to the list or set of that name."""
    source = _source(module)
    return any(f"{name}.{verb}(".encode() in source for verb in ("append", "add", "insert"))


def _source(module: str) -> bytes:
    file = origins.file_of(sys.modules.get(module)) or ""
    return (origins.read_source(file) or b"") if file.endswith(".py") else b""


@functools.lru_cache(maxsize=16)
def _tree(module: str, only_if_it_sets: bool = False) -> ast.Module:
    source = _source(module)
    if not only_if_it_sets or any(w in source for w in (b" global ", b"def set", b"def conf")):
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    return ast.Module([], [])


@functools.cache
def _stores_in(module: str) -> dict[str, list[Verdict]]:
    found: dict[str, list[Verdict]] = {}
    for function in ast.walk(_tree(module)):
        if isinstance(function, _Function) and function.name != "__init__":
            for name, verdict in _stores_of(function):
                found.setdefault(name, []).append(verdict)
    return found


def _stores_of(function: _Function) -> Iterator[tuple[str, Verdict]]:
    nodes = list(ast.walk(function))
    shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    given = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self", "cls"}
    if given:
        bound = (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        given |= set(bound) - shared
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.While)]
    # A test that involves a caller's value only checks whether the setting is already so.
    awaited = {name for test in tests if not given & _names_in(test) for name in _names_in(test)}
    awaited |= shared & set(_filled_when_missing(nodes))
    makes_calls = any(isinstance(node, ast.Call) for node in nodes)
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or not node.value:
            continue
        for target in _targets(node):
            if isinstance(target, ast.Name) and target.id not in shared:
                continue
            name = _name_of(target)
            if name in awaited or isinstance(node, ast.AugAssign):
                yield name, Verdict.INTERNAL
            elif given & _names_in(node.value):
                yield name, Verdict.SETTING
            elif isinstance(node.value, ast.Constant) and not function.name.startswith("_"):
                yield name, Verdict.UNCLEAR if makes_calls else Verdict.SETTING
            else:
                yield name, Verdict.INTERNAL


def _filled_when_missing(nodes: list[ast.AST]) -> Iterator[str]:
    """``_pool``, for ``pool = _pool`` and then ``if pool is None: _pool = pool = Pool(size)``."""
    copies = {(_name_of(n.targets[0]), _name_of(n.value)) for n in nodes if type(n) is ast.Assign}
    for node in nodes:
        match node:
            case ast.If(ast.Compare(ast.Name(local), [ast.Is()], [ast.Constant(None)]), body):
                stored = (_name_of(t) for n in body if type(n) is ast.Assign for t in _targets(n))
                yield from (name for name in stored if (local, name) in copies)


def _targets(statement: ast.Assign | ast.AnnAssign | ast.AugAssign) -> Iterator[ast.expr]:
    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
        yield from target.elts if isinstance(target, ast.Tuple) else [target]


def _name_of(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _names_in(expression: ast.AST) -> set[str]:
    return set(map(_name_of, ast.walk(expression))) - {""}
