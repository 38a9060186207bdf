"""Notices settings of libraries that we do not know, as plain values that differ from the import.

Right after a library is imported, we remember the plain values in its modules, and in the classes,
small containers and objects that those hold. Whatever differs later was changed by the notebook or
by the library itself, and ``verdicts`` tells which. Of every library we also remember which
attributes its main classes had, as that is where extensions and accessors are added.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from nbcancel._util import suppress_and_log
from nbcancel.variables.modules import origins, paths
from nbcancel.variables.modules.origins import package_of
from nbcancel.variables.modules.paths import ABSENT, Path, Reference
from nbcancel.variables.objects import ATOMS, IMMUTABLE_TYPE, is_constant

from . import verdicts
from .verdicts import Verdict

_FOR_SETTINGS = re.compile(r"conf|setting|option|default|param|pref|flag|context|state|path", re.I)
_SMALL, _MANY, _DEPTH = 100, 100, 3
_READING = ("items", "keys", "__iter__", "__len__", "__getitem__")

#: Where a library's value is, what it was, what it is now, and whether it is a setting.
ValueChange = tuple[Reference, Any, Any, Verdict]


class _Container(NamedTuple):
    """A dict, list or set in a library, and what it held."""

    module: str
    path: Path
    owner: Any
    now: Any
    then: Any
    #: For a dict whose keys can be added to.
    keys: frozenset[Any] | None = None

    def is_unchanged(self) -> bool:
        with suppress_and_log():  # an array has taken a number's place
            if type(self.then) is not dict:
                return bool(self.now == self.then)
            grown = self.keys is not None and len(self.keys) != len(self.now)
            return not grown and bool(self.then.items() <= self.now.items())
        return False


class ValueWatcher:
    """Remembers libraries' plain values, and tells which have changed."""

    def __init__(self, known: Iterable[str]) -> None:
        """The values in the ``known`` packages are not looked at, as their settings are listed."""
        self._known = set(known)
        self._containers: dict[str, list[_Container]] = {}
        #: Those of modules that were imported unobserved, until they are first asked for.
        self._late: dict[str, list[_Container]] = {}

    def remember(self, name: str, *, is_late: bool = False) -> None:
        """``is_late`` if the module has been in use since its import."""
        package, module = package_of(name), sys.modules.get(name)
        scope, containers = origins.globals_of(module), self._containers.setdefault(package, [])
        if name == package:
            for key, value in [(None, module), *scope.copy().items()]:
                is_class = issubclass(type(value), type) and not value.__flags__ & IMMUTABLE_TYPE  # type: ignore[union-attr]
                if key is None or (is_class and package_of(value.__module__) == package):
                    now = vars(value) if is_class else scope
                    keys = frozenset(k for k, v in now.copy().items() if not _holds_users_code(v))
                    containers.append(_Container(name, (key,) if key else (), value, now, {}, keys))
        if package not in self._known:
            found = list(_containers_in(name, (), module, scope, set()))
            # A large package has thousands of constants, which would slow every step.
            if len(containers) + len(found) > _MANY:
                found = [container for container in found if _is_likely(container)]
            containers += found
            if is_late:
                self._late.setdefault(package, []).extend(found)

    def changes(self, packages: Iterable[str]) -> Iterator[ValueChange]:
        """What has changed in those packages since the last time."""
        for package in packages:
            for container in self._late.pop(package, ()):
                _go_back_to_the_source(container)
            for container in self._renew(package):
                yield from _changes_in(container)

    def forget_changes(self, package: str) -> None:
        """Such as those that importing one of its plug-ins has made."""
        if package not in self._late:
            self._renew(package)

    def _renew(self, package: str) -> list[_Container]:
        containers, changed = self._containers.get(package, []), []
        for index, container in enumerate(containers):
            if not container.is_unchanged():
                changed.append(container)
                containers[index] = _as_it_is_now(container)
        return changed


def _is_likely(container: _Container) -> bool:
    """Whether its name or its code suggests that it holds settings."""
    if _is_for_settings((container.module, *container.path)) or "." not in container.module:
        return True
    if isinstance(container.owner, type):
        return any(name.startswith(("set", "enable", "disable")) for name in container.now)
    return not container.path and verdicts.assigns_globals(container.module)


def _containers_in(
    module: str, path: Path, owner: Any, now: Any, seen: set[int]
) -> Iterator[_Container]:
    is_dict, then = owner is now, {}
    for key, value in list(now.items()):
        if type(key) is not str or key.startswith("__"):
            continue
        kind = type(value)
        if kind in ATOMS or (kind is tuple and len(value) <= _SMALL and is_constant(value)):
            then[key] = value
        elif len(path) < _DEPTH and id(value) not in seen:
            inner = (*path, (key,) if is_dict else key)
            if (held := _inside(module, inner, value)) is None:
                continue
            seen.add(id(value))
            if kind in (list, set):
                yield _Container(module, (*inner, paths.CONTENTS), value, value, value.copy())
            else:
                yield from _containers_in(module, inner, value, held, seen)
            if not issubclass(kind, type):
                then[key] = value
    if then or is_dict:
        yield _Container(module, path, owner, now, then, frozenset(now) if is_dict else None)


def _inside(module: str, path: Path, value: Any) -> Any:
    """The dict, list or set that a value keeps its settings in, if it could have any."""
    kind = type(value)
    if issubclass(kind, type):
        return vars(value) if len(path) == 1 and vars(value).get("__module__") == module else None
    if kind in (list, set):
        is_public = not _last_name(path).startswith("_")
        is_wanted = len(value) <= _SMALL and (is_public or _is_for_settings(path))
        is_wanted = is_wanted and "cache" not in str(path).lower()
        return value if is_wanted and all(map(is_constant, value)) else None
    # Looking into a dict with methods of its own could set it off.
    is_dict = issubclass(kind, dict) and all(getattr(kind, n) is getattr(dict, n) for n in _READING)
    if is_dict or kind in (OrderedDict, defaultdict):
        held = value
    elif kind is SimpleNamespace or package_of(kind.__module__) == package_of(module):
        if issubclass(kind, ModuleType) or not kind.__dictoffset__:
            return None
        held = None
        with suppress_and_log():  # a proxy may have nothing behind it yet
            held = object.__getattribute__(value, "__dict__")
        if type(held) is not dict:
            return None
    else:
        return None
    return held if len(held) <= _SMALL or _is_for_settings((*path, kind.__name__)) else None


def _last_name(path: Path) -> str:
    return path[-1] if type(path[-1]) is str else str(path[-1][0])


def _is_for_settings(path: Path) -> bool:
    return bool(_FOR_SETTINGS.search(str(path)))


def _changes_in(container: _Container) -> Iterator[ValueChange]:
    module, path, owner, now, then, keys = container
    if type(then) is not dict:
        if all(map(is_constant, now)):
            # If the library fills it, as with the names of plug-ins, more may belong with it.
            is_own = verdicts.is_filled_by(module, _last_name(path[:-1]))
            verdict = Verdict.UNCLEAR if is_own and not _is_for_settings(path) else Verdict.SETTING
            yield Reference(module, path), then, now, verdict
        return
    is_dict = owner is now
    for key, new in {**dict.fromkeys(then, ABSENT), **now}.items():
        old = then.get(key, ABSENT)
        if type(key) is not str or key.startswith("__") or old is new:
            continue
        if old is ABSENT and (keys is None or key in keys or not _is_addition(container, key, new)):
            continue
        if is_constant(old) and is_constant(new) and old == new:
            continue
        homes = (module, type(owner).__module__)
        is_users = old is ABSENT or _holds_users_code(new)
        verdict = Verdict.SETTING if is_users else verdicts.judge(key, homes, is_constant(new))
        yield Reference(module, (*path, (key,) if is_dict else key)), old, new, verdict


def _is_addition(container: _Container, key: str, value: Any) -> bool:
    """Whether a new key is the notebook's doing, and no cache or late import of the library's."""
    if container.owner is container.now:
        path = container.path
        is_cache = "cache" in str(path).lower() or "memo" in str(path).lower()
        is_wanted = _is_for_settings(path) if is_constant(value) else _holds_users_code(value)
        return is_wanted and not is_cache
    if _holds_users_code(value):
        return True
    # As `tqdm.pandas()` adds methods to pandas' classes.
    maker = package_of(getattr(value, "__module__", None) or container.module)
    is_foreign = maker not in (container.module, "nbcancel", *sys.stdlib_module_names)
    return isinstance(container.owner, type) and callable(value) and is_foreign and key[0] != "_"


def _holds_users_code(value: Any) -> bool:
    parts = [value]
    if not issubclass(type(value), type | ModuleType):
        with contextlib.suppress(AttributeError, TypeError):
            parts += object.__getattribute__(value, "__dict__").values()
    if type(value) in (property, staticmethod, classmethod):
        parts.append(value.fget if type(value) is property else value.__func__)
    return any(map(origins.was_written_by_user, parts))


def _as_it_is_now(container: _Container) -> _Container:
    if type(container.then) is not dict:
        return container._replace(then=container.now.copy())
    now = dict(container.now)
    then = {key: now[key] for key in container.then if key in now}
    return container._replace(then=then, keys=None if container.keys is None else frozenset(now))


def _go_back_to_the_source(container: _Container) -> None:
    """For a module that was imported unobserved: its file tells what its literals were."""
    path, then = container.path, container.then
    if type(then) is dict and (not path or _is_for_settings(path[:1])):
        found: Any = verdicts.literals_of(container.module)
        for step in path:
            found = found.get(_last_name((step,))) if type(found) is dict else None
        if type(found) is dict:
            then.update({key: found[key] for key in then.keys() & found if is_constant(found[key])})
