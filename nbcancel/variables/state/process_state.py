"""The working folder, ``sys.path`` and environment, which a worker takes from its notebook."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
from typing import Any, NamedTuple

from nbcancel.variables.modules import installing
from nbcancel.variables.modules.loaded import user_modules

#: Lists, with commas, the environment variables that a worker keeps as they are.
_PINNED = "NBCANCEL_PINNED_ENV"


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _raw_environment() -> dict[Any, Any]:
    """Comparing this is a hundred times faster than decoding ``os.environ``."""
    raw = getattr(os.environ, "_data", None)
    return raw if isinstance(raw, dict) else dict(os.environ)


class ProcessState(NamedTuple):
    """A process's working folder, ``sys.path`` and environment."""

    folder: str | None
    path: list[str]
    environment: dict[str, str]

    @classmethod
    def current(cls) -> ProcessState:
        return cls(_folder(), list(sys.path), dict(os.environ))

    def restore(self) -> None:
        """Take it on, in the interpreter that has taken the notebook's place."""
        change = self.current().change_to(self)
        change._replace(environment={k: v for k, v in change.environment.items() if v}).apply()

    def change_to(self, new: ProcessState) -> ProcessChange:
        then, now = self.environment, new.environment
        names = (then.keys() | now.keys()) - {_PINNED, *os.environ.get(_PINNED, "").split(",")}
        return ProcessChange(
            new.folder if new.folder != self.folder else None,
            new.path if new.path != self.path else None,
            {name: now.get(name) for name in names if now.get(name) != then.get(name)},
        )


class ProcessChange(NamedTuple):
    """What a step did to the state. None means unchanged, and in ``environment`` deleted."""

    folder: str | None
    path: list[str] | None
    environment: dict[str, str | None]

    def apply(self) -> None:
        if self.folder is not None:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self.folder)
        if self.path is not None:
            sys.path[:] = self.path
        if self.folder is not None or self.path is not None:
            importlib.invalidate_caches()
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _Mark:
    """Remembers the state that went with some packed bytes."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self.state = ProcessState.current()
        self._raw = (_folder(), list(sys.path), dict(_raw_environment()))

    def still_holds(self) -> bool:
        return self._raw == (_folder(), sys.path, _raw_environment())


class ProcessSync:
    """Captures this process's state for a worker, or in a worker applies its caller's."""

    def __init__(self) -> None:
        #: Devices on other machines. The environment, secrets and all, is not sent to them.
        self.far_devices: set[str] = set()
        self._follows = True
        #: The variables that came from the notebook or went to it. Others are the worker's own.
        self._shared: set[str] = set()
        self._captured: _Mark | None = None
        self._applied: _Mark | None = None
        self._reloaded = installing.ReloadedModules()

    def keep_own(self) -> None:
        """Ignore the caller's state, which means nothing to a worker on another machine."""
        self._follows = False

    def follows_caller(self) -> bool:
        return self._follows

    def is_far(self, device: str | None) -> bool:
        return bool(self.far_devices and device and device.partition(":")[0] in self.far_devices)

    def capture(self, device: str | None = None) -> tuple[bytes, list[installing.Code]]:
        """The packed state, and a script's reloaded modules. A notebook sends its modules whole."""
        reloaded = [] if user_modules.is_on else self._reloaded()
        if self.is_far(device):
            return b"", reloaded
        mark = self._captured
        if mark is None or not mark.still_holds():
            mark = self._captured = _Mark(pickle.dumps(ProcessState.current()))
        return mark.packed, reloaded

    def apply(self, captured: tuple[bytes, list[installing.Code]]) -> None:
        (packed, reloaded), last = captured, self._applied
        if self._follows and packed and not (last and last.packed == packed and last.still_holds()):
            wanted = pickle.loads(packed)
            change = ProcessState.current().change_to(wanted)
            for name in change.environment.keys() - wanted.environment.keys() - self._shared:
                del change.environment[name]
            self._shared.update(wanted.environment)
            change.apply()
            self._applied = _Mark(packed)
        if reloaded:
            installing.install([code for code in reloaded if code.name in sys.modules])

    def apply_again(self) -> None:
        """Undo what a module's top level has done, which the notebook may have overruled since."""
        if self._applied:
            self.apply((self._applied.packed, []))

    def change_since_applied(self) -> ProcessChange | None:
        if self._applied is None or self._applied.still_holds():
            return None
        change = self._applied.state.change_to(ProcessState.current())
        self._shared.update(change.environment)
        return change


process = ProcessSync()
