"""Decides who owns a thread, task or process that is being started.

The caller's stack tells. What the user's code starts is the step's child work. What a library
starts is cancelled only if the step turns out to be waiting on it. Known helpers are nobody's.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from nbcancel._util import suppress_and_log
from nbcancel.cancel import ChildWork, current_work, exemption, frames

USER, LIBRARY, RELAY, HELPER, LOOP, OURS = "user library relay helper loop ours".split()  # noqa: SIM905
Names = Iterable[str]

# Their threads and processes serve later cells too, and are not worth a word to the user.
_KERNEL = ("IPython", "asyncio", "debugpy", "ipykernel", "tornado", "zmq")
_POOLS = ("concurrent", "distributed", "joblib", "loky", "multiprocessing", "torch.utils.data")
HELPERS = (*_KERNEL, *_POOLS, "fsspec", "tqdm")


class OwnerRules(dict[str, str]):
    """The rules for one kind of work. As a dict, it caches the role of each source file.

    ``relays`` names the modules that only pass a request on, and ``for_user`` those that start
    nothing but what the user asked for. Both cover submodules, and the longest name wins.
    """

    def __init__(
        self, relays: Names, *, helpers: Names = HELPERS, for_user: Names = (), loop: str = HELPER
    ) -> None:
        self._roles = {
            **dict.fromkeys(helpers, HELPER),
            **dict.fromkeys([*relays, "threading", "contextlib"], RELAY),
            **dict.fromkeys(for_user, USER),
            "asyncio.events": loop,
            "nbcancel": OURS,
        }

    def owner_of(
        self, frame: FrameType | None, target: object = None, *, for_libraries: bool = True
    ) -> ChildWork | None:
        """The child work that gets what is requested at ``frame``, and will call ``target``."""
        work = current_work()
        if work is None or exemption():
            return None
        while frame is not None:
            role = self.get(frame.f_code.co_filename) or self._learn(frame)
            if role is USER or (role is OURS and frames.is_boundary(frame)):
                return work
            if role is LIBRARY:
                if is_users(target):
                    return work
                return self._library_started(work, frame) if for_libraries else None
            if role is not RELAY and not (role is OURS and frames.is_transparent(frame)):
                return work if role is LOOP and is_users(target) else None
            frame = frame.f_back
        return None

    def _library_started(self, work: ChildWork, frame: FrameType) -> ChildWork | None:
        entry = None
        for outer in frames.outwards(frame) if self is pool_task_rules else ():
            role = self.get(outer.f_code.co_filename) or self._learn(outer)
            if role is USER or role is OURS:
                break
            entry = outer.f_code
        return work.of_library(frame.f_code, str(frame.f_globals.get("__name__")), entry)

    def _learn(self, frame: FrameType) -> str:
        path = frame.f_code.co_filename
        name = str(frame.f_globals.get("__name__"))
        while name and name not in self._roles:
            name = name.rpartition(".")[0]
        role = self._roles.get(name)
        if role is not OURS and not frames.is_library_file(path):
            role = USER
        self[path] = role = role or LIBRARY
        return role


pool_rules = OwnerRules(relays=["multiprocessing.context"])
pool_task_rules = OwnerRules(
    relays=["asyncio", "concurrent", "loky", "multiprocessing.pool", "tqdm"],
    helpers=["distributed", "ipykernel", "tornado"],
    for_user=["joblib"],
    loop=USER,
)


def is_users(target: Any) -> bool:
    """Whether a function, a method or a coroutine is the user's own code."""
    while isinstance(target, functools.partial):
        target = target.func
    for name in ("__code__", "cr_code"):
        with suppress_and_log():  # a proxy may answer anything
            if code := getattr(target, name, None):
                return not frames.is_library_file(code.co_filename)
    return False


def hide_own_frame(error: BaseException) -> None:
    """Call in a hook's ``except``, before a bare ``raise``, to leave the traceback as on stock."""
    entry = error.__traceback__
    if entry is not None and entry.tb_frame is sys._getframe(1):
        error.__traceback__ = entry.tb_next
