"""The working folder, ``sys.path`` and environment, which a worker takes from its notebook."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
from typing import Any, NamedTuple

from .modules import installing
from .modules.loaded import registry


class State(NamedTuple):
    folder: str | None
    path: list[str]
    environment: dict[str, str]


class Change(NamedTuple):
    """What a step did to the state. None means unchanged, and in ``environment`` deleted."""

    folder: str | None
    path: list[str] | None
    environment: dict[str, str | None]


#: Lists, with commas, the environment variables that a worker keeps as they are.
_PINNED = "NBCANCEL_PINNED_ENV"

#: Devices on other machines. The notebook's environment, secrets and all, is not sent to them.
far_devices: set[str] = set()

_follows = True
#: The variables that came from the notebook or went to it. Others are the worker's own.
_shared_variables: set[str] = set()


def keep_own_process_state() -> None:
    """In a worker on another machine, where the notebook's folders and settings mean nothing."""
    global _follows
    _follows = False


def follows_caller() -> bool:
    return _follows


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _raw_environment() -> dict[Any, Any]:
    """Comparing this is a hundred times faster than decoding ``os.environ``."""
    raw = getattr(os.environ, "_data", None)
    return raw if isinstance(raw, dict) else dict(os.environ)


def current() -> State:
    return State(_folder(), list(sys.path), dict(os.environ))


class _Mark:
    """Remembers the state that went with some packed bytes."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self.state = current()
        self._raw = (_folder(), list(sys.path), dict(_raw_environment()))

    def still_holds(self) -> bool:
        return self._raw == (_folder(), sys.path, _raw_environment())


_captured: _Mark | None = None
_applied: _Mark | None = None


_reloaded = installing.Reloads()


def is_far(device: str | None) -> bool:
    return bool(far_devices and device and device.partition(":")[0] in far_devices)


def capture_process_state(device: str | None = None) -> tuple[bytes, list[installing.Code]]:
    """With it go a script's reloaded modules. A notebook sends its modules whole."""
    global _captured
    reloaded = [] if registry.is_on else _reloaded()
    if is_far(device):
        return b"", reloaded
    mark = _captured
    if mark is None or not mark.still_holds():
        mark = _captured = _Mark(pickle.dumps(current()))
    return mark.packed, reloaded


def apply_process_state(captured: tuple[bytes, list[installing.Code]]) -> None:
    global _applied
    packed, reloaded = captured
    follows = _follows and packed
    if follows and (_applied is None or _applied.packed != packed or not _applied.still_holds()):
        wanted = pickle.loads(packed)
        change = _difference(current(), wanted)
        for name in change.environment.keys() - wanted.environment.keys() - _shared_variables:
            del change.environment[name]
        _shared_variables.update(wanted.environment)
        apply_change(change)
        _applied = _Mark(packed)
    if reloaded:
        installing.install([code for code in reloaded if code.name in sys.modules])


def apply_again() -> None:
    """After a module's top level has run, which the notebook may have overruled since."""
    if _applied is not None:
        apply_process_state((_applied.packed, []))


def restore(state: State) -> None:
    """The same, in the interpreter that has taken the notebook's place."""
    change = _difference(current(), state)
    apply_change(change._replace(environment={k: v for k, v in change.environment.items() if v}))


def change_since_applied() -> Change | None:
    if _applied is None or _applied.still_holds():
        return None
    change = _difference(_applied.state, current())
    _shared_variables.update(change.environment)
    return change


def _difference(old: State, new: State) -> Change:
    pinned = {_PINNED, *os.environ.get(_PINNED, "").split(",")}
    names = (old.environment.keys() | new.environment.keys()) - pinned
    return Change(
        new.folder if new.folder != old.folder else None,
        new.path if new.path != old.path else None,
        {
            name: new.environment.get(name)
            for name in names
            if new.environment.get(name) != old.environment.get(name)
        },
    )


def apply_change(change: Change) -> None:
    if change.folder is not None:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(change.folder)
    if change.path is not None:
        sys.path[:] = change.path
    if change.folder is not None or change.path is not None:
        importlib.invalidate_caches()
    for name, value in change.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
