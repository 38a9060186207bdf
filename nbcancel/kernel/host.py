"""Tells the code and the threads that came with the kernel from the user's.

A host such as Colab has its own classes, and threads for metrics, inspectors and debuggers. The
user has not started those, and cannot start them again.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import zmq

from nbcancel._util import Loss, list_names
from nbcancel.cancel import frames, interrupts

from .launch import Launch

_STOCK = ("ipykernel", "IPython", "jupyter_client", "jupyter_core", "traitlets", "builtins")
_SOCKETS = socket.socket, zmq.Socket, zmq.Poller, zmq.Context


def code_places(kernel: Any) -> tuple[str, ...]:
    """The folders and files of the host's own application, kernel and shell classes."""
    classes = (
        base for each in (kernel.parent, kernel, kernel.shell) for base in type(each).__mro__
    )
    return tuple(filter(None, set(map(_place_of, classes))))


class HostThreads:
    """Those that began before the kernel served, and those that run the host's own code."""

    def __init__(self, app: Any) -> None:
        self._shell = app.shell
        # Threads are listed as they began, and the poller begins right before the kernel serves.
        has_mark = app.poller is not None or not hasattr(app.kernel, "io_loop")
        earlier = itertools.takewhile(lambda each: each is not app.poller, threading.enumerate())
        self._first = weakref.WeakSet(earlier if has_mark else ())
        self._places = (*code_places(app.kernel), *filter(None, [Launch.of(app).file]))

    def includes(self, thread: threading.Thread) -> bool:
        """For a thread that is running. One with the notebook's code on its stack is the user's."""
        stack = _stack_of(thread)
        if any(frame.f_globals is self._shell.user_global_ns for frame in stack):
            return False
        is_debuggers = getattr(thread, "is_pydev_daemon_thread", False)
        outermost = [frame for frame in stack if self._is_hosts(frame) or not _is_standard(frame)]
        return thread in self._first or is_debuggers or any(map(self._is_hosts, outermost[-1:]))

    def can_start_again(self, thread: threading.Thread) -> bool:
        """Whether it is a service that waits in the host's own code, or in the standard library.

        Another library may have state that belongs to the thread. A socket may be in the middle of
        a message, or hold the port that the thread would ask for, and ZeroMQ's is dead in a fork.
        """
        stack = _stack_of(thread)
        is_plain = all(self._is_hosts(frame) or _is_standard(frame) for frame in stack)
        if not (thread.daemon and stack and is_plain):
            return False
        return not any(issubclass(type(value), _SOCKETS) for value in self.in_hand(thread))

    def in_hand(self, thread: threading.Thread) -> Iterator[object]:
        """The variables that the host's code on its stack has or names, and their attributes."""
        for frame in filter(self._is_hosts, _stack_of(thread)):
            named = map(frame.f_globals.get, frame.f_code.co_names)
            for value in (*frames.variables_of(frame).values(), *named):
                yield value
                with contextlib.suppress(AttributeError):
                    yield from list(object.__getattribute__(value, "__dict__").values())

    def _is_hosts(self, frame: Any) -> bool:
        """By the file, as Colab's inspector fills its globals with the notebook's."""
        return bool(frame.f_code.co_filename.startswith(self._places))


def thread_losses(
    lost: list[threading.Thread], started_again: list[threading.Thread]
) -> list[Loss]:
    """What to tell the user of those that a rollback has ended."""
    found = []
    if lost:
        remedy = (
            f"A full reset (%reset_devices --deep) starts {'them' if lost[1:] else 'it'} again."
        )
        found.append(Loss(_named(lost), remedy))
    if started_again:
        remedy = (
            "They start again by themselves." if started_again[1:] else "It starts again by itself."
        )
        found.append(Loss(f"the progress of {_named(started_again)}", remedy))
    return found


def _named(threads: list[threading.Thread]) -> str:
    names = list_names([thread.name for thread in threads])
    return f"the kernel's own thread{'s' * (len(threads) > 1)} {names}"


def _stack_of(thread: threading.Thread) -> list[Any]:
    stack = frames.outwards(interrupts.top_frame(thread.ident or 0))
    return [frame for frame in stack if not frames.is_ours(frame)]


def _is_standard(frame: Any) -> bool:
    """ipykernel 6.29 wraps each thread's ``run``."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package == "ipykernel"


def _place_of(kind: type) -> str | None:
    """The folder of its package, or else its module's file."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    package = kind.__module__.partition(".")[0]
    if not file or package in (*_STOCK, "__main__", *sys.stdlib_module_names):
        return None
    return os.path.dirname(file) + os.sep if getattr(module, "__package__", "") else str(file)
