"""The user's own modules as this process loaded them: their source, and what they hold.

A module travels in two parts. Its source, as it was at the import, is run on the other side. That
makes its *definitions* (functions, classes, imports) and repeats what it registers with libraries,
neither of which pickle can do. All else is its *state*, which is pickled with the variables and put
over what the source made. A definition that has since been replaced or edited counts as state.

If the source is no longer to be had, the module starts empty and all that it holds is state.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbcancel._util import suppress_and_log
from nbcancel.adapters.imports import unfinished_imports

from . import origins, paths, scanning
from .paths import Path

# Their objects are part of the code, and are often compared by identity.
_PART_OF_THE_CODE = {"__future__", "typing", "typing_extensions", "collections.abc", "logging"}
_DATA = (type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset)
_DISPATCHER = getattr(functools.singledispatch(len), "__code__", None)
_SOURCE = "nbcancel_source"

_order = itertools.count()


class UserModule:
    """One of the user's modules. Make it when that has just run, or as soon after as can be."""

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name, self.module, self.spec = name, module, vars(module).get("__spec__")
        self.file: str = vars(module)["__file__"]
        noted: tuple[int, bytes | None] | None = getattr(self.spec, _SOURCE, None)
        # Modules that import each other must be entered in the same order.
        self.order, self._text = noted or (next(_order), origins.read_source(self.file))
        #: The definitions, as the source made them.
        self.made: dict[Path, Any] = {}
        for path, value in self._walk((), module, lambda path, _: path in self.made):
            if self._may_be_definition(path, value):
                self.made[path] = value
            parts: dict[Path, Any] = {path: value}
            if path[-1] in ("__defaults__", "__kwdefaults__"):
                items = value.items() if type(value) is dict else enumerate(value)
                parts = {(*path, (key,)): item for key, item in items}
            for at, part in parts.items():
                if _is_marker(part) and not paths.reference_to(part):
                    paths.references[id(part)] = paths.Reference(name, at)

    @functools.cached_property
    def _codes(self) -> set[CodeType]:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return set(_nested(compile(self._text or b"", self.file, "exec", dont_inherit=True)))
        return set()

    @functools.cached_property
    def source(self) -> bytes | None:
        """None if the file was edited or removed before it could be read."""
        is_intact = self._codes and all(map(self._is_unedited, self.made.values()))
        return self._text if is_intact else None

    @functools.cached_property
    def scan(self) -> scanning.Scan:
        scan = scanning.scan(self._text or b"")
        scan.assigned = {path for path in scan.assigned if path[0] in scan.imports}
        scan.imports = {k: v for k, v in scan.imports.items() if not origins.is_users(v[0])}
        return scan

    @functools.cached_property
    def names(self) -> set[str]:
        """Every name in its code, among them those of the modules that it imports."""
        return {name for code in self._codes for name in code.co_names}

    @functools.cached_property
    def _made_ids(self) -> set[int]:
        made = [*self.made.values()]
        return {*map(id, made), *(id(m.__func__) for m in made if type(m) is staticmethod)}

    def defines(self, value: object) -> bool:
        """Whether running the source makes this function or class."""
        return self.source is not None and id(value) in self._made_ids and self._is_unedited(value)

    def contents(self) -> dict[Path, Any]:
        """All that it holds now. A definition has ``AS_DEFINED`` for a value."""
        if self.source is None:
            return {(k,): v for k, v in vars(self.module).copy().items() if not _is_special(k)}
        return {
            path: paths.Marker.AS_DEFINED if self._is_as_defined(path, value) else value
            for path, value in self._walk((), self.module, self._is_as_defined)
        }

    def _is_as_defined(self, path: Path, value: Any) -> bool:
        if len(path) == 1 and (origin := self.scan.imports.get(path[0])) and origin[1]:
            is_librarys = origins.is_library(origin[0])
            if is_librarys and origins.globals_of(sys.modules[origin[0]]).get(origin[1]) is value:
                return True
        if self.made.get(path, self) is not value or not self._is_unedited(value):
            return False
        # What it imported from another module may have been reloaded there.
        return len(path) > 1 or not _has_a_name(value) or _is_found_by_name(value)

    def _is_unedited(self, value: Any) -> bool:
        while type(value) is not FunctionType or value.__code__.co_filename != self.file:
            if (inner := _wrapped_by(value)) is None:
                return True
            value = inner
        return value.__code__ in self._codes

    def _walk(
        self, path: Path, owner: Any, is_definition: Callable[[Path, Any], bool]
    ) -> Iterator[tuple[Path, Any]]:
        """Each value and, after a class or a function of this module, what is in it."""
        for steps, value in _parts_of(owner):
            inner = (*path, *steps)
            yield inner, value
            if inner not in self.made or not is_definition(inner, value):
                continue
            if type(value) in (staticmethod, classmethod):
                inner, value = (*inner, "__func__"), value.__func__
            if type(value) is FunctionType and value.__code__ is _DISPATCHER:
                yield (*inner, paths.OVERLOADS), paths.get(value, (paths.OVERLOADS,))
            if issubclass(type(value), type):
                is_here = value.__module__ == self.name
                is_ours = is_here and value.__qualname__.split(".") == [*inner]
            else:
                is_function = type(value) is FunctionType and value.__module__ == self.name
                is_ours = is_function and _is_from_a_users_file(value) and len(inner) < 12
            if is_ours:
                yield from self._walk(inner, value, is_definition)

    def _may_be_definition(self, path: Path, value: Any) -> bool:
        kind = type(value)
        if kind in _DATA:
            return False
        is_code = issubclass(kind, ModuleType) or kind.__module__ in _PART_OF_THE_CODE
        if is_code or _is_marker(value):
            return not hasattr(kind, "emit")  # a handler of logging has state
        if origins.is_users_or_notebook(kind.__module__) and not issubclass(kind, type):
            return len(path) > 1 and hasattr(kind, "__get__")
        if kind is FunctionType and value.__globals__.get("__name__") == "__main__":
            return False
        if len(path) == 1:
            return _has_a_name(value) and _is_found_by_name(value)
        # A library's metaclass, as for a table or a schema, ties what it makes to the class.
        owner = paths.get(self.module, path[:-1])
        maker = type(owner).__module__
        is_standard = origins.package_of(maker) in sys.stdlib_module_names
        is_managed = isinstance(owner, type) and not is_standard and origins.is_library(maker)
        return is_managed or _has_a_name(value) or hasattr(kind, "__get__")


def _parts_of(owner: Any) -> Iterator[tuple[Path, Any]]:
    is_class, is_enum = issubclass(type(owner), type), isinstance(owner, enum.EnumType)
    for name, value in vars(owner).copy().items():
        if is_enum and (name in owner.__members__ or name[0] == name[-1] == "_"):
            continue
        if is_class and name in ("_abc_impl", "__annotate__", "__annotate_func__"):
            continue
        if not _is_special(name) or (is_class and type(value) is FunctionType):
            yield (name,), value
    if type(owner) is FunctionType:
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(owner, name):
                yield (name,), defaults
        for index, name in enumerate(owner.__code__.co_freevars):
            cell = ("__closure__", (index,), "cell_contents")
            if not _is_special(name) and (value := paths.get(owner, cell)) is not paths.ABSENT:
                yield cell, value


def _is_special(name: object) -> bool:
    return type(name) is not str or (name.startswith("__") and name.endswith("__"))


def _is_from_a_users_file(function: FunctionType) -> bool:
    """Generated methods, such as those of a dataclass, are not."""
    home, file = function.__globals__, function.__code__.co_filename
    return file == home.get("__file__") and origins.is_users(home["__name__"])


def _wrapped_by(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    if type(value) is property:
        return value.fget
    if callable(value) and not issubclass(type(value), type):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(value, "__dict__").get("__wrapped__")
    return None


def _has_a_name(value: Any) -> bool:
    if callable(value):
        with suppress_and_log():
            return type(value.__qualname__) is type(value.__module__) is str
    return False


def _is_found_by_name(value: Any) -> bool:
    if origins.is_library(value.__module__) and "<" not in value.__qualname__:
        return True
    return paths.get(sys.modules.get(value.__module__), (*value.__qualname__.split("."),)) is value


def _is_marker(value: object) -> bool:
    """Whether it is an object that code knows by its identity, such as ``dataclasses.MISSING``."""
    kind = type(value)
    if kind in _DATA or not origins.is_library(kind.__module__):
        return False
    known = origins.globals_of(sys.modules[kind.__module__]).copy().values()
    return kind is object or any(value is each for each in known)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def note_source(spec: ModuleSpec, source: bytes | None = None) -> None:
    """Keep the source of a module that is about to run, which is its file's unless given."""
    text = origins.read_source(spec.origin or "") if source is None else source
    setattr(spec, _SOURCE, (next(_order), text))


class UserModules:
    """The user's modules in this process."""

    def __init__(self) -> None:
        #: False in a script, whose workers import its modules for themselves.
        self.is_on = False
        self._loaded: dict[str, UserModule] = {}
        self._names: list[str] = []
        self._seen: tuple[int, object] = (0, None)

    def names(self) -> list[str]:
        if self._seen != (seen := (len(sys.modules), next(reversed(sys.modules)))):
            # A module moves to the end once it has run, so this puts importers first.
            self._seen, self._names = seen, [*filter(origins.is_users, reversed([*sys.modules]))]
        halves = unfinished_imports()  # what these hold so far must not be put over the whole
        return [name for name in self._names if name not in halves]

    def get(self, name: str) -> UserModule | None:
        if not origins.is_users(name):
            return None
        module, known = sys.modules[name], self._loaded.get(name)
        # A reload gives a module a new spec.
        if not (known and known.module is module and known.spec is vars(module).get("__spec__")):
            known = self._loaded[name] = UserModule(name, module)
        return known

    def all(self) -> list[UserModule]:
        return sorted(filter(None, map(self.get, self.names())), key=lambda loaded: loaded.order)


user_modules = UserModules()
