"""Threads, and a ``Cancelled`` that lands where Python drops exceptions."""

from __future__ import annotations

import concurrent.futures
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..core import attached
from ..core.errors import Cancelled
from ..core.family import Family
from ..core.scope import scope_here
from .ownership import Starters, hide_own_frame
from .registry import Adapter

_starters = Starters(plumbing=["multiprocessing.dummy"])


class ThreadAdapter(Adapter):
    module = "threading"

    def install(self) -> None:
        start_thread = threading.Thread.start
        report_dropped = sys.unraisablehook

        @functools.wraps(start_thread)
        def start(self: threading.Thread) -> None:
            family = _starters.family_for(sys._getframe(1), _target_of(self))
            if family is None or self in attached.threads:
                return start_thread(self)
            own_run = vars(self).get("run")
            vars(self)["run"] = functools.partial(_run, self, family, self.run, own_run)
            attached.threads[self] = family
            try:
                return start_thread(self)
            except Exception:
                attached.threads.pop(self, None)
                _restore_run(self, own_run)
                raise

        def unraisablehook(dropped: Any) -> None:
            scope = scope_here() if isinstance(dropped.exc_value, Cancelled) else None
            if scope and scope.is_cancelled:
                scope.deliver_again()  # a finalizer or a gc callback has eaten it
            else:
                report_dropped(dropped)

        self.patch(threading.Thread, "start", start)
        self.patch(sys, "unraisablehook", unraisablehook)


def _target_of(thread: threading.Thread) -> object:
    names = vars(thread)
    return names.get("_target") or names.get("function") or type(thread).run


def _restore_run(thread: threading.Thread, own_run: object) -> None:
    if own_run is None:
        vars(thread).pop("run", None)
    else:
        vars(thread)["run"] = own_run


def _run(
    thread: threading.Thread, family: Family, run: Callable[[], object], own_run: object
) -> None:
    _restore_run(thread, own_run)
    try:
        attached.run_owned(family, run)
    except BaseException as error:
        cancelled = isinstance(error, concurrent.futures.CancelledError)
        if not (cancelled and attached.threads.get(thread, family).is_doomed):
            hide_own_frame(error)
            raise
    finally:
        owner = attached.threads.get(thread, family)
        if not (owner.is_doomed and owner.scope):  # or else the reaper waits for its very end
            attached.threads.pop(thread, None)
