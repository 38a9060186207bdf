"""Which family, if any, gets the work that is being started.

A step owns what the user's code starts in it. What a library starts goes to a branch, which is
cancelled only if the step turns out to be waiting on it. Known helpers go nowhere.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from nbcancel._util import suppress_and_log
from nbcancel.cancel import ChildWork, is_boundary, is_library_file, is_transparent, outwards
from nbcancel.cancel import Exemption as Exemption
from nbcancel.cancel import child_work as families
from nbcancel.cancel import exemption as exemption
from nbcancel.cancel import unowned as unowned

USER, LIBRARY, PLUMBING, HELPER, LOOP, OURS = "user library plumbing helper loop ours".split()  # noqa: SIM905

# Their threads and processes serve later cells too, and are not worth a word to the user.
HELPERS = (
    "IPython",
    "asyncio",
    "concurrent",
    "debugpy",
    "distributed",
    "fsspec",
    "ipykernel",
    "joblib",
    "loky",
    "multiprocessing",
    "torch.utils.data",
    "tornado",
    "tqdm",
    "zmq",
)


class Starters(dict[str, str]):
    """Tells who is starting one kind of work. It caches the role of each source file.

    ``plumbing`` names the modules that only pass a request on, and ``for_user`` those that start
    nothing but what the user asked for. Both cover submodules, and the longest name wins.
    """

    def __init__(
        self,
        plumbing: Iterable[str],
        *,
        helpers: Iterable[str] = HELPERS,
        for_user: Iterable[str] = (),
        loop: str = HELPER,
    ) -> None:
        self._roles = {
            **dict.fromkeys(helpers, HELPER),
            **dict.fromkeys([*plumbing, "threading", "contextlib"], PLUMBING),
            **dict.fromkeys(for_user, USER),
            "asyncio.events": loop,
            "nbcancel": OURS,
        }

    def family_for(
        self, frame: FrameType | None, target: object = None, *, branches: bool = True
    ) -> ChildWork | None:
        """The family of work that is requested at ``frame``, and will call ``target``."""
        family = families.current()
        if family is None or exemption():
            return None
        return self.choose(family, frame, target, branches=branches)

    def choose(
        self, family: ChildWork, frame: FrameType | None, target: object, *, branches: bool = True
    ) -> ChildWork | None:
        while frame is not None:
            role = self.get(frame.f_code.co_filename) or self._learn(frame)
            if role is USER or (role is OURS and is_boundary(frame)):
                return family
            if role is LIBRARY:
                if is_users(target):
                    return family
                return self._branch(family, frame) if branches else None
            if role is not PLUMBING and not (role is OURS and is_transparent(frame)):
                return family if role is LOOP and is_users(target) else None
            frame = frame.f_back
        return None

    def _branch(self, family: ChildWork, frame: FrameType) -> ChildWork | None:
        entry = None
        for outer in outwards(frame) if self is pool_task_starters else ():
            role = self.get(outer.f_code.co_filename) or self._learn(outer)
            if role is USER or role is OURS:
                break
            entry = outer.f_code
        return family.branch(frame.f_code, str(frame.f_globals.get("__name__")), entry)

    def _learn(self, frame: FrameType) -> str:
        path = frame.f_code.co_filename
        name = str(frame.f_globals.get("__name__"))
        while name and name not in self._roles:
            name = name.rpartition(".")[0]
        role = self._roles.get(name)
        if role is not OURS and not is_library_file(path):
            role = USER
        self[path] = role = role or LIBRARY
        return role


pool_starters = Starters(plumbing=["multiprocessing.context"])
pool_task_starters = Starters(
    plumbing=["asyncio", "concurrent", "loky", "multiprocessing.pool", "tqdm"],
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
            return not is_library_file(getattr(target, name).co_filename)
    return False


def hide_own_frame(error: BaseException) -> None:
    """Call in a hook's ``except``, before a bare ``raise``, to leave the traceback as on stock."""
    entry = error.__traceback__
    if entry is not None and entry.tb_frame is sys._getframe(1):
        error.__traceback__ = entry.tb_next
