"""Keeps a copy in a worker from running the user's ``__del__``.

That would remove the folder, or close the account, that the notebook's own object still uses.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable

from .origins import was_written_by_user

_finalize = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))


@functools.lru_cache(maxsize=2048)
def has_users_finalizer(cls: type) -> bool:
    return any("__del__" in vars(base) and was_written_by_user(base) for base in cls.__mro__)


def disarm(objects: Iterable[object]) -> None:
    """Python finalizes an object only once, so do it now, with a finalizer that does nothing."""
    for value in objects:
        if has_users_finalizer(cls := type(value)):  # type: ignore[arg-type]
            own = vars(cls).get("__del__")
            type.__setattr__(cls, "__del__", lambda self: None)
            _finalize(value)
            type.__setattr__(cls, "__del__", own) if own else type.__delattr__(cls, "__del__")
