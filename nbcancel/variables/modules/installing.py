"""Makes the user's modules on the receiving side, from the source that the sender had loaded."""

from __future__ import annotations
import __future__

import ast
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any, NamedTuple

from nbcancel._util import debug
from nbcancel.cancel import call_interruptibly, summarize

from . import finalizers, paths
from .loaded import UserModule, note_source, user_modules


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

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if code := self.codes.get(name):
            how: dict[str, Any] = {"loader": self, "submodule_search_locations": code.folders}
            spec = spec_from_file_location(name, code.file, **how)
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
    present = ((code, user_modules.get(code.name)) for code in codes)
    due = [code for code, loaded in present if not loaded or (loaded.source or b"") != code.source]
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
    name: str,
    defined: list[paths.Path],
    others: list[paths.Path],
    is_left: Callable[[str, paths.Path], bool],
) -> None:
    """Have the module hold these definitions as its source made them, and only ``others`` more."""
    if (loaded := user_modules.get(name)) is None:
        return
    module, now = loaded.module, loaded.contents()
    for path in defined:
        is_changed = now.pop(path, None) is not paths.Marker.AS_DEFINED
        if is_changed and path in loaded.made and not is_left(name, path):
            paths.put(module, path, loaded.made[path])
    for path in now.keys() - set(others):
        # What is inside a value that is about to be replaced does not matter.
        stays = any(path[:length] in now for length in range(1, len(path))) or is_left(name, path)
        if not (stays or isinstance(paths.get(module, path), ModuleType)):
            paths.put(module, path, paths.ABSENT)


class ReloadedModules:
    """In a script, the modules that have been reloaded, which its workers then reload too."""

    def __init__(self) -> None:
        self._first_specs: dict[str, object] = {}

    def __call__(self) -> list[Code]:
        reloaded = []
        for name in user_modules.names():
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if self._first_specs.setdefault(name, spec) is not spec:
                reloaded.append(user_modules.get(name))
        return [Code.of(loaded) for loaded in reloaded if loaded and loaded.source]
