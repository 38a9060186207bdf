"""Finds threads that cannot be given ``Cancelled`` because they are inside a library's native call.

Invariant: a library is only ever interrupted for a thread whose scope is *owed* a cancel and that
has stayed in one call since. That alone spares shields, clean-up code and other steps, lets short
calls finish, and costs nothing until something is cancelled.

An adapter subclasses ``StallAdapter``, interrupts its library in ``on_stall``, and raises
``owed_here()`` in place of the error that the library then makes.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

from nbcancel._util import Patches, call_and_log, spawn
from nbcancel.adapters.registry import Adapter
from nbcancel.cancel import Cancelled, Scope, context, frames, interrupts, scope, top_frames

# Searching all of memory for an operand is slow, so unknown calls get a while to end first.
_SEARCH_AFTER = 0.04
# How long an interrupted library has to return, before the usual delivery starts again.
_TURN = 0.25
_ATTEMPTS = 3
_JUST_NOW = 1.0

_is_quiet = ContextVar("nbcancel_quiet", default=False)


class Stall:
    """One native call that keeps a scope from getting its ``Cancelled``."""

    def __init__(self, owed: Scope, frame: FrameType) -> None:
        self.scope = owed
        self.frame = frame
        self._offset = frame.f_lasti
        self._since = time.monotonic()
        self._others_were_at = {top: top.f_lasti for top in _other_threads_frames()}
        self._attempts = 0
        self._next_attempt = 0.0
        self._notes: set[str] = set()
        self._addresses: set[int] | None = None
        self._operands: dict[int, object] = {}
        self.may_search = True
        self._searched = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def persists(self) -> bool:
        top = interrupts.top_frame(self.scope.thread_id)
        return top is self.frame and top.f_lasti == self._offset and self.scope.is_owed

    def inside(self, code: CodeType) -> list[dict[str, Any]]:
        """The variables of each call of ``code`` that is under way, innermost first."""
        return [dict(f.f_locals) for f in frames.outwards(self.frame) if f.f_code is code]

    def calls(self, callees: Collection[int]) -> bool:
        """Whether the call is to one of the functions with these ids."""
        return not self._wanted().isdisjoint(callees)

    def among(self, objects: Iterable[object]) -> list[object]:
        """Those of ``objects`` that the call was given."""
        return [found for found in objects if id(found) in self._wanted()]

    def may_call(self, names: set[str]) -> bool:
        """Whether the frame's code mentions one of these: a bound method's id says nothing."""
        return not names.isdisjoint(self.frame.f_code.co_names)

    def find(self, pick: Callable[[list[object]], list[object]], *, likely: bool) -> list[object]:
        """``pick`` of the operands. Memory is searched only if the quick ways find nothing."""
        return pick(self.known_operands) or pick(self._all_operands(search=likely))

    @property
    def known_operands(self) -> list[object]:
        self._wanted()
        return list(self._operands.values())

    def _all_operands(self, search: bool) -> list[object]:
        missing = self._wanted() - self._operands.keys()
        may_search = missing and self.may_search and not self._searched
        if may_search and (search or self._is_unexplained()):
            if search:
                self.scope.hold_off(_TURN)  # or a forced thread is given up as blocked meanwhile
            _search_memory([self, *_watcher.stalls()])
        return list(self._operands.values())

    def is_shared(self, resource: object, used: Callable[[list[object]], Iterable[object]]) -> bool:
        """Whether an uncancelled thread has all along been in a call on ``resource``."""
        from . import call_arguments

        for top in self.bystanders():
            if self._others_were_at.get(top) != top.f_lasti:
                continue  # it came later, and is only waiting for its turn
            wanted = call_arguments.addresses(top)
            given = list(call_arguments.named(top, wanted).values())
            uses_it = id(resource) in wanted or any(found is resource for found in used(given))
            if uses_it and top in self.bystanders():  # a frame that has ended holds rubbish
                return True
        return False

    def bystanders(self) -> list[FrameType]:
        """The running frame of each thread that is not being cancelled."""
        exempt = {stall.scope.thread_id for stall in (self, *_watcher.stalls())}
        exempt.add(threading.get_ident())
        return [top for thread_id, top in top_frames().items() if thread_id not in exempt]

    def take_turn(self) -> bool:
        """Whether to interrupt the library now. If so, the caller must deliver the cancel."""
        now = time.monotonic()
        if self._attempts >= _ATTEMPTS or now < self._next_attempt or not self.persists():
            return False
        # An interrupt that comes just before the library starts to listen is lost.
        self._attempts += 1
        self._next_attempt = now + 0.05 * self._attempts
        self.scope.hold_off(_TURN)
        return True

    def note_once(self, text: str) -> None:
        if text not in self._notes and self.scope.step:
            self._notes.add(text)
            self.scope.step.note(text)

    def _is_unexplained(self) -> bool:
        """A search stops every thread for a while, so not for waits, nor for our own wrappers."""
        package = str(self.frame.f_globals.get("__name__")).partition(".")[0]
        known = package == "nbcancel" or package in sys.stdlib_module_names
        waits = self.calls({id(time.sleep)})
        return self.seconds > _SEARCH_AFTER and not (known or waits or self._attempts)

    def _wanted(self) -> set[int]:
        from . import call_arguments  # needs ctypes and dis, which only a cancel should pay for

        if self._addresses is None:
            self._addresses = call_arguments.addresses(self.frame)
            self._operands = call_arguments.named(self.frame, self._addresses)
        return self._addresses


def _other_threads_frames() -> list[FrameType]:
    frames_by_thread = top_frames()
    del frames_by_thread[threading.get_ident()]
    return list(frames_by_thread.values())


def _search_memory(stalls: list[Stall]) -> None:
    from . import call_arguments

    stalls = [stall for stall in stalls if not stall._searched]
    found = call_arguments.among(gc.get_objects(), set().union(*(s._wanted() for s in stalls)))
    for stall in stalls:
        stall._searched = True
        stall._operands |= call_arguments.among(found.values(), stall._wanted())
        stall._operands |= call_arguments.among(
            call_arguments.held_by(stall._operands.values()), stall._wanted()
        )


class _Watcher:
    """Its thread runs only while some scope is owed a cancel."""

    def __init__(self) -> None:
        self.handlers: list[Callable[[Stall], None]] = []
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._owed: dict[Scope, Stall | None] = {}
        self._newest = 0.0
        self._running = False

    def stalls(self) -> list[Stall]:
        return [stall for stall in list(self._owed.values()) if stall]

    def watch(self, owed: Scope) -> None:
        with self._lock:
            if owed not in self._owed:
                self._owed[owed] = _stall_of(owed)
                self._newest = time.monotonic()
            start, self._running = not self._running, True
        if start:
            spawn("stalls", self._run)

    def _run(self) -> None:
        while self._look_without_collecting():
            time.sleep(min(0.025, 0.003 + (time.monotonic() - self._newest) / 16))

    def _look_without_collecting(self) -> bool:
        """A finalizer, such as an old cursor's, may wait for the very call that is to be ended."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            return self._look()
        finally:
            if collecting:
                gc.enable()

    def _look(self) -> bool:
        with self._lock:
            self._owed = {owed: stall for owed, stall in self._owed.items() if owed.is_owed}
            self._running = bool(self._owed)
            if not self._running:
                return False
            scopes = list(self._owed)
        # Nested scopes are owed together, and their thread needs interrupting once.
        covered = {
            outer
            for owed in scopes
            for outer in owed.enclosing()
            if outer is not owed and outer.task is owed.task
        }
        for owed in scopes:
            stall = self._owed[owed]
            if owed in covered:
                self._owed[owed] = None
            elif stall and stall.persists():
                # One library's search of memory must not hold up another that needs none.
                for may_search in (False, True):
                    stall.may_search = may_search
                    for handler in list(self.handlers):
                        call_and_log(handler, stall)
                    if stall._attempts:
                        break
            else:
                self._owed[owed] = _stall_of(owed)
        return True


def _stall_of(owed: Scope) -> Stall | None:
    top = interrupts.top_frame(owed.thread_id)
    if top is not None and frames.is_interruptible(top) and owed._is_running_at(top):
        return Stall(owed, top)
    return None


_watcher = _Watcher()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watcher.forget)


class StallAdapter(Adapter):
    """An adapter for a library that has a call to interrupt it from another thread."""

    def __init__(self) -> None:
        self.patches = Patches()

    def on_stall(self, stall: Stall) -> None:
        """Called again and again, on a helper thread, for every library's stalls. Never blocks."""
        raise NotImplementedError

    def install(self) -> None:
        if not _watcher.handlers:
            scope.owed_hooks.append(_watcher.watch)
        _watcher.handlers.append(self.on_stall)

    def uninstall(self) -> None:
        self.patches.undo()
        if self.on_stall in _watcher.handlers:
            _watcher.handlers.remove(self.on_stall)
            if not _watcher.handlers:
                scope.owed_hooks.remove(_watcher.watch)

    def intercept(self, kind: type[Exception], replace: Callable[[str], Cancelled | None]) -> None:
        """Whenever the library makes a ``kind``, raise ``replace(message)`` if that is not None.

        The native code then fails with that, so no handler of the user's ever sees the original.
        """
        original = kind.__init__

        def __init__(error: Exception, /, *args: Any, **kwargs: Any) -> None:
            original(error, *args, **kwargs)
            message = args[0] if args and isinstance(args[0], str) else ""
            if not _is_quiet.get() and (cancelled := replace(message)):
                raise cancelled

        self.patches.replace(kind, "__init__", __init__)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For an adapter's own use of its library, whose errors it wants as they are."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def scopes_here() -> list[Scope]:
    """The open scopes that this very thread or task runs in, innermost first."""
    here = scope.scope_here()
    return list(here.enclosing()) if here else []


def owed_here() -> Cancelled | None:
    """The ``Cancelled`` that this thread is owed. It counts as delivered: raise it."""
    owed = [here for here in scopes_here() if here.is_owed]
    return scope.cancellation(owed[0].manager) if owed else None


def swallowed_here(since: float | None = None) -> Cancelled | None:
    """``Cancelled`` anew, if it was raised just now, in a callback whose errors a library eats."""
    since = time.monotonic() - _JUST_NOW if since is None else since
    told = [here for here in scopes_here() if here.last_raised > since]
    return scope.cancellation(told[0].manager) if told else None


def note(text: str) -> None:
    if step := context.live().step:
        step.note(text)
