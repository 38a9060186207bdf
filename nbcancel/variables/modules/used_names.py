"""Which global names a piece of code may use.

The answer errs towards too many: a name too many costs time, a name too few is a ``NameError``.
"""

from __future__ import annotations

import ast
import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

_WORD = re.compile(r"[^\W\d]\w*")
# How pandas, the shell and SQL engines mention a variable of their caller.
_MENTION = re.compile(r"(?:[@$]|\b(?:from|join)\s+)([^\W\d]\w*)", re.IGNORECASE)
_LONGEST_TEXT = 20_000

#: They run text as code, so any word of any text may be a name.
_EVALUATORS = frozenset(
    {"eval", "exec", "evaluate", "timeit", "Timer", "runctx", "cProfile", "get_type_hints"}
    | {"run_line_magic", "run_cell_magic", "run_cell", "system", "getoutput", "__annotations__"}
)
#: They expose the whole namespace, as ``globals`` does.
_REFLECTORS = frozenset({"f_globals", "__globals__", "user_ns", "__main__"})
_TOP_LEVEL_REFLECTORS = frozenset({"locals", "vars", "dir"})
_MAGICS = frozenset({"run_line_magic", "run_cell_magic"})
_LISTING_MAGICS = frozenset({"who", "whos", "who_ls", "psearch", "reset", "reset_selective"})
_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)


@dataclass
class Usage:
    """The names that some code reads, binds and mentions."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    #: Read on every path through the code, before anything could have bound them.
    certain: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    #: The modules that it imports in any way, also in its functions.
    packages: set[str] = field(default_factory=set)
    #: The names that its loops and ``with`` blocks bind.
    scratch: set[str] = field(default_factory=set)
    #: The words of its texts, which matter if it ``evaluates``.
    words: set[str] = field(default_factory=set)
    evaluates: bool = False
    everything: bool = False

    def add(self, other: Usage) -> None:
        """Take in code that this code may call."""
        self.reads |= other.reads
        self.binds |= other.binds
        self.attributes |= other.attributes
        self.packages |= other.packages
        self.words |= other.words
        self.evaluates |= other.evaluates
        self.everything |= other.everything

    def add_text(self, text: str) -> None:
        if len(text) <= _LONGEST_TEXT:
            words = _WORD.findall(text)
            self.words.update(words)
            self.reads.update(words if "~" in text else _MENTION.findall(text))  # y ~ f(x)

    def names(self) -> set[str]:
        return self.reads | self.words if self.evaluates else self.reads


def of_source(source: str) -> Usage:
    """For a cell, after IPython has turned its magics into calls."""
    try:
        tree = ast.parse(source)
        code = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return Usage()  # running it will report that
    usage = Usage()
    _scan(code, usage, top_level=True)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            usage.imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.withitem):
            target = node.optional_vars if isinstance(node, ast.withitem) else node.target
            parts = ast.walk(target) if target else ()
            usage.scratch.update(part.id for part in parts if isinstance(part, ast.Name))
        elif isinstance(node, ast.Call):
            _scan_call(node, usage)
    return usage


@functools.lru_cache(maxsize=4096)
def of_function(code: CodeType) -> Usage:
    """The result is shared: do not change it."""
    usage = Usage()
    _scan(code, usage, top_level=False)
    usage.everything |= bool(usage.reads & {"eval", "exec"})
    return usage


def _scan(code: CodeType, usage: Usage, *, top_level: bool) -> None:
    # Until the first branch or handler, the instructions run in order.
    straight = top_level
    bound: set[str] = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if instruction.opcode in _JUMPS or (operation == "NOP" and code.co_exceptiontable):
            straight = False
        elif operation in ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            if name not in bound:
                usage.reads.add(name)
                if straight:
                    usage.certain.add(name)
        elif operation in ("DELETE_NAME", "DELETE_GLOBAL"):
            usage.binds.add(name)
        elif operation == "STORE_GLOBAL" or (operation == "STORE_NAME" and top_level):
            usage.binds.add(name)
            if straight:
                bound.add(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM", "IMPORT_NAME"):
            usage.attributes.add(name)
            if operation == "IMPORT_NAME":
                usage.packages.add(name)
        elif operation == "SETUP_ANNOTATIONS":
            usage.evaluates = True  # a forward reference in quotes
    # `model.eval()` and `model.evaluate(x)` are common, but only matter beside a telling text.
    usage.evaluates |= not _EVALUATORS.isdisjoint(code.co_names)
    usage.everything |= "globals" in usage.reads or not _REFLECTORS.isdisjoint(code.co_names)
    for constant in _flatten(code.co_consts):
        if isinstance(constant, CodeType):
            _scan(constant, usage, top_level=False)
        elif isinstance(constant, str):
            usage.add_text(constant)


def _flatten(constants: tuple[object, ...] | frozenset[object]) -> Iterator[object]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _flatten(constant)
        else:
            yield constant


def _scan_call(call: ast.Call, usage: Usage) -> None:
    constants = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
    texts = [constant for constant in constants if isinstance(constant, str)]
    if isinstance(call.func, ast.Name):
        if call.func.id in _TOP_LEVEL_REFLECTORS and not call.args:
            usage.everything = True
        elif call.func.id in ("eval", "exec"):
            usage.everything |= not texts
            for text in texts:
                _scan_embedded(text, usage)
    elif isinstance(call.func, ast.Attribute) and call.func.attr in _MAGICS and texts:
        usage.everything |= texts[0] in _LISTING_MAGICS or (texts[0] == "run" and "-i" in texts[-1])
        for text in texts[1:]:
            _scan_embedded(text, usage)


def _scan_embedded(text: str, usage: Usage) -> None:
    embedded = of_source(text.strip())
    usage.add(embedded)
    usage.imports |= embedded.imports
    usage.scratch |= embedded.scratch
    usage.attributes.update(_WORD.findall(text))
