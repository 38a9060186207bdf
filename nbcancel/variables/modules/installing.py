"""Makes the user's modules on the receiving side, from the source that the sender had loaded."""

from __future__ import annotations
import __future__

import ast
import importlib
import importlib.util
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from nbcancel._util import debug
from nbcancel.cancel import call_interruptibly, summarize

from . import finalizers, paths
from .loaded import UserModule, note_source, user_modules
from .paths import Path


class Code(NamedTuple):
    """What a module is made from."""

    name: str
    file: str
    #: Empty if all that the module holds comes as state.
    source: bytes
    #: A package's ``__path__``.
    folders: list[str] | None

    @classmethod
    def of(cls, loaded: UserModule) -> Code:
        folders = vars(loaded.module).get("__path__")
        return cls(loaded.name, loaded.file, loaded.source or b"", folders and list(folders))


class _Installer:
    """A finder and loader for the modules of one transfer, which may import each other."""

    def __init__(self, codes: Iterable[Code]) -> None:
        self.codes = {code.name: code for code in codes}
        self.notes: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if code := self.codes.get(name):
            spec = importlib.util.spec_from_file_location(
                name,
                code.file,
                loader=self,  # type: ignore[arg-type]
                submodule_search_locations=code.folders,
            )
            assert spec is not None
            note_source(spec, code.source)
            return spec
        if any(inner.startswith(f"{name}.") for inner in self.codes):  # a folder with no __init__
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        code, spec = self.codes[module.__name__], module.__spec__
        assert spec is not None
        spec.loader = module.__loader__ = SourceFileLoader(code.name, code.file)
        self._run(code, vars(module))
        # The notebook's own objects are about to replace them.
        finalizers.disarm(vars(module).copy().values())
        if (loaded := user_modules.get(code.name)) and not code.source:
            loaded.source = None

    def _run(self, code: Code, scope: dict[str, Any]) -> None:
        """Skips a statement that fails, as when its data file is gone: the state fills the gap."""
        flags = 0
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code.source, code.file)
        while tree.body:
            with warnings.catch_warnings(action="ignore"):
                compiled = compile(tree, code.file, "exec", flags, dont_inherit=True)
            flags = compiled.co_flags & __future__.annotations.compiler_flag
            try:
                call_interruptibly(exec, compiled, scope)
                return
            except (Exception, SystemExit) as error:
                steps = traceback.walk_tb(error.__traceback__)
                line = next(line for frame, line in steps if frame.f_code is compiled)
                self.notes.append(
                    f"line {line} of {os.path.basename(code.file)} failed when the module was "
                    f"made again, and was left out ({summarize(error)})"
                )
                tree.body = [statement for statement in tree.body if statement.lineno > line]


def install(codes: Sequence[Code], *, updates_old_objects: bool = False) -> list[str] | None:
    """Run those that are missing or differ. Returns what the user must know, or None if none ran.

    ``updates_old_objects`` is for ``%autoreload``, which gives old instances the new class.
    """
    due = [code for code in codes if not _is_installed(code)]
    if not due:
        return None
    debug("running the source of %s", [code.name for code in due])
    installer = _Installer(due)
    outdated = {code.name for code in due if code.name in sys.modules}
    sys.meta_path.insert(0, installer)
    try:
        for code in due:
            if code.name in outdated:
                _reload(sys.modules[code.name], updates_old_objects)
            else:
                importlib.import_module(code.name)
    finally:
        sys.meta_path.remove(installer)
    return installer.notes


def _is_installed(code: Code) -> bool:
    loaded = user_modules.get(code.name)
    return loaded is not None and (loaded.source or b"") == code.source


_old_objects: dict[Any, Any] = {}


def _reload(module: ModuleType, updates_old_objects: bool) -> None:
    try:
        if updates_old_objects:
            from IPython.extensions.autoreload import superreload

            superreload(module, importlib.reload, _old_objects)
        else:
            importlib.reload(module)
    except BaseException:
        sys.modules.pop(module.__name__, None)  # it is half old and half new
        raise


def reset(
    name: str, defined: Iterable[Path], others: Iterable[Path], is_left: Callable[[Path], bool]
) -> None:
    """Have the module hold these definitions as its source made them, and only ``others`` more."""
    if (loaded := user_modules.get(name)) is None:
        return
    now = loaded.contents()
    for path in defined:
        if (
            now.pop(path, None) is not paths.Marker.AS_DEFINED
            and path in loaded.made
            and not is_left(path)
        ):
            paths.put(loaded.module, path, loaded.made[path])
    for path in now.keys() - set(others):
        # What is inside a value that is about to be replaced does not matter.
        is_inside = any(path[:length] in now for length in range(1, len(path)))
        if not (
            is_inside or is_left(path) or isinstance(paths.get(loaded.module, path), ModuleType)
        ):
            paths.put(loaded.module, path, paths.ABSENT)


class ReloadedModules:
    """In a script, the modules that have been reloaded, which its workers then reload too."""

    def __init__(self) -> None:
        self._first_specs: dict[str, object] = {}

    def __call__(self) -> list[Code]:
        specs = {
            name: getattr(sys.modules.get(name), "__spec__", None) for name in user_modules.names()
        }
        names = (
            n for n, spec in specs.items() if self._first_specs.setdefault(n, spec) is not spec
        )
        return [
            Code.of(loaded) for loaded in map(user_modules.get, names) if loaded and loaded.source
        ]
