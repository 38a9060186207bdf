"""The threads, processes and tasks that a scope's work started.

Invariant: starting work only records which family it is in; all the rest is done by a reaper,
after a cancel. A family has a manager of its own, which the reaper raises once the starting code
has been told and is in no shield, so that code never sees its children fail before it is told.

A family has three kinds of relatives:

- *sides*, for work started under another manager: in a shield, or to clean up after a cancel;
- *branches*, for what a library function started. They are spared unless the step waits on them;
- *wards*, which it has adopted: the families of inner scopes that ended without a cancel.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from enum import Enum
from types import CodeType, FrameType
from typing import TYPE_CHECKING, TypeVar, cast

from nbcancel._util import call_and_log
from nbcancel.cancel import context, hooks
from nbcancel.cancel.manager import CancellationManager, Level

from . import owned
from .awaited import Waits, is_chosen_wait
from .members import Member

if TYPE_CHECKING:
    from nbcancel.cancel.scope import Scope

    from .reaper import Reaper

_M = TypeVar("_M", bound=Member)

_lock = threading.RLock()
_current_layer = context.current

#: What ``current()`` has answered, for hooks that cannot afford to call it. A family takes itself
#: out when it is cancelled, adopted or closed. Nothing is entered under an exemption.
known: dict[context.CancelContext, ChildWork] = {}


class Exemption(Enum):
    SPARED = "belongs to no step"
    APART = "belongs to no step, and is not sheltered either"


_exemption: ContextVar[Exemption | None] = ContextVar("nbcancel_exemption", default=None)
exemption = _exemption.get


@contextlib.contextmanager
def unowned(*, sheltered: bool = False) -> Iterator[None]:
    """Threads, tasks and processes that are started in the block belong to no step."""
    token = _exemption.set(Exemption.SPARED if sheltered else Exemption.APART)
    outer = context.live()  # a layer of its own is not in `known`
    layer = context.push(outer.visible, outer.checked, outer.owner, outer.scope, outer.step)
    try:
        yield
    finally:
        context.pop(layer)
        _exemption.reset(token)


class ChildWork:
    def __init__(self, scope: Scope, trigger: CancellationManager | None) -> None:
        self.manager = CancellationManager()
        self.layer = owned.ChildContext(self, trigger or scope.manager, scope.step)
        #: The scope that started the work; None once the work belongs to nobody.
        self.scope: Scope | None = scope
        self.trigger = trigger
        self.members: dict[Hashable, Member] = {}
        self.sides: dict[CancellationManager, ChildWork] = {}
        self.branches: dict[tuple[int, int], Branch] = {}
        self.waits = Waits()
        self.reaper: Reaper | None = None
        self.is_side = False
        self.last_loop: object = None
        self._wards: weakref.WeakSet[ChildWork] | None = None
        self._heir: ChildWork | None = None
        self._sweep_at = 64
        self._known_at: list[context.CancelContext] = []

    @property
    def home(self) -> ChildWork:
        """The family that has adopted this one, or itself."""
        family = self
        while family._heir is not None:
            family = family._heir
        return family

    @property
    def is_doomed(self) -> bool:
        """Whether a cancel has reached the work, or is on its way."""
        trigger = self.home.trigger
        return bool(self.manager.level or (trigger and trigger.level))

    def obtain(self, key: Hashable, make: Callable[[], _M]) -> _M:
        """The member that is filed under ``key``, made if there is none."""
        member = self.members.get(key)
        if member is None:
            with _lock:
                home = self.home
                if len(home.members) >= home._sweep_at:
                    home._sweep()
                if (member := home.members.get(key)) is None:
                    member = home.members[key] = make()
            home._wake_reaper()
        return cast(_M, member)

    def add(self, member: _M) -> _M:
        return self.obtain(member, lambda: member)

    def branch(self, starter: CodeType, module: str, entry: CodeType | None) -> Branch | None:
        """The family of what the library function ``starter`` starts."""
        key = id(starter), id(entry)
        branch = self.branches.get(key)
        if branch is None:
            with _lock:
                home = self.home
                if home.scope is None:
                    return None
                made = Branch(home.scope, starter, module, entry)
                branch = home.branches.setdefault(key, made)
        return branch

    def adopt(self, ward: ChildWork) -> None:
        with _lock:
            ward._disarm()
            ward._heir, ward.trigger, ward.scope = self, None, self.scope
            ward.layer.visible, ward.layer.step = self.layer.visible, self.layer.step
            if self._wards is None:
                self._wards = weakref.WeakSet()
            self._wards.add(ward)
            members, ward.members = ward.members, {}
            for key, member in members.items():
                mine = self.members.get(key)
                if member.is_spent() or (mine and mine.absorb(member)):
                    continue
                if self.obtain(key, lambda: member) is not member:  # noqa: B023
                    self.add(member)
            sides, ward.sides = ward.sides, {}
            for side in sides.values():
                if not side.is_doomed:
                    self.adopt(side)
            branches, ward.branches = ward.branches, {}
            for branch in branches.values():
                if twin := self.branch(branch.starter, branch.module, branch.entry):
                    twin.adopt(branch)
        ward.manager.follow(self.manager)

    def release(self) -> None:
        """Let the work go: from now on it belongs to no step."""
        with _lock:
            for family in list(self._with_relatives()):
                family._disarm()
                family.scope = family.trigger = family.last_loop = None
                family.layer.clear()
                family.waits = Waits()
                family.members, family.sides, family.branches = {}, {}, {}

    def scope_closed(self, scope: Scope) -> None:
        self._forget_layers()
        if scope.manager.level:
            self._wake_reaper()
        elif scope.step and scope.step.is_background and scope.step.manager is scope.manager:
            scope.step.add_done_callback(self._release_unless_doomed)  # a partial run goes on
        elif heir := current():
            heir.adopt(self)
        else:
            self.release()

    def note_waits(self, stack: Iterable[FrameType]) -> None:
        """Remember what a thread or task was waiting on when the cancel reached it."""
        self.home._forget_layers()
        scope = self.home.scope
        self.home.waits.read(stack, scope.grace if scope else 0)

    def _side(self, scope: Scope, owner: CancellationManager) -> ChildWork:
        with _lock:
            if (side := self.sides.get(owner)) is None:
                side = self.sides[owner] = ChildWork(scope, owner)
                side.is_side = True
                side._arm()
            return side

    def _arm(self) -> None:
        if self.trigger:
            self.trigger.watch(self._wake_reaper)

    def _forget_layers(self) -> None:
        with _lock:
            while self._known_at:
                known.pop(self._known_at.pop(), None)

    def _disarm(self) -> None:
        self._forget_layers()
        if self.trigger:
            self.trigger.unwatch(self._wake_reaper)

    def _release_unless_doomed(self, step: object) -> None:
        if not self.is_doomed:
            self.release()

    def _wake_reaper(self) -> None:
        with _lock:
            if not (self.trigger and self.trigger.level and self.scope):
                return
            self._forget_layers()
            if self.reaper is None or self.reaper.finished.is_set():
                from .reaper import Reaper  # which is built on this module

                self.reaper = Reaper(self, self.scope, self.trigger)
            self.reaper.bell.set()

    def _sweep(self) -> None:
        for key, member in list(self.members.items()):
            if member.is_spent():
                del self.members[key]
        self._sweep_at = 64 + 2 * len(self.members)

    def _with_relatives(self) -> Iterator[ChildWork]:
        yield self
        for relative in (*(self._wards or ()), *self.sides.values(), *self.branches.values()):
            if not (relative.is_side and relative.reaper and not relative.reaper.finished.is_set()):
                yield from relative._with_relatives()


class Branch(ChildWork):
    def __init__(
        self, scope: Scope, starter: CodeType, module: str, entry: CodeType | None
    ) -> None:
        super().__init__(scope, None)
        self.starter = starter
        self.module = module
        #: For pool tasks: the library function that the user had called.
        self.entry = entry


def current() -> ChildWork | None:
    """The family of work that is started here and now, or None outside all steps."""
    layer = _current_layer()
    if (family := known.get(layer)) or layer is context.NOTHING:
        return family
    family = _find_current()
    if family and layer is context.live() and not (exemption() or isinstance(family, Branch)):
        with _lock:
            if family._heir is None and family.scope and family.scope.is_open:
                if len(family._known_at) > 64:
                    family._forget_layers()
                family._known_at.append(layer)
                known[layer] = family
                if family.is_doomed or (layer.owner and layer.owner.level):
                    family._forget_layers()
    return family


def _find_current() -> ChildWork | None:
    layer = context.live()
    scope, owner = layer.scope, context.owner()
    if scope is None or owner is None or not scope.is_open:
        return None
    if isinstance(layer, owned.ChildContext) and not isinstance(scope, owned.OwnedScope):
        return layer.family.home  # a callback, or a context that has been carried to another thread
    if scope.manager.level and layer.owner is scope.manager:
        child = owned.here()
        if child and child.family and not child.has_been_told:
            return child.family.home  # it cannot be cleaning up yet
    with _lock:
        family = ensure(scope).home
        if family.scope is None:
            return None
        return family if owner is scope.manager else family._side(family.scope, owner)


def end_side(scope: Scope | None, owner: CancellationManager) -> None:
    """Work that was started under ``owner``, a shield that has ended, is protected no longer."""
    side = scope and scope.family and scope.family.home.sides.pop(owner, None)
    if side and not side.is_doomed and (heir := current()):
        heir.adopt(side)


def ensure(scope: Scope) -> ChildWork:
    """The scope's family, made now if it has started nothing."""
    with _lock:
        if scope.family is None:
            scope.family = ChildWork(scope, scope.manager)
            scope.family._arm()
        return scope.family


def kill_now(scope: Scope) -> None:
    """Kill the processes of a scope that will never close. Any thread may call this."""
    for nested in (scope, *scope._nested()):
        root = nested.family
        for owner in (root, *root.sides.values()) if root else ():
            for member in list(owner.members.values()):
                call_and_log(member.kill)


def settle(scope: Scope) -> None:
    """Wait until what a cancelled scope started is gone, and report what is not.

    Call it on the scope's thread, once the work has returned.
    """
    if reaper := _reaper_of(scope):
        reaper.blocked_thread = threading.get_ident()
        reaper.cancel_tasks_of_blocked_loops()
        reaper.bell.set()
        while not reaper.finished.is_set():
            try:
                reaper.finished.wait()
            except KeyboardInterrupt as error:
                if type(error) is KeyboardInterrupt:  # Ctrl-C in a script
                    scope.manager.escalate(Level.FORCE)


async def settle_async(scope: Scope) -> None:
    """``settle`` for a scope whose event loop must keep running meanwhile."""
    import asyncio

    own, pause = _reaper_of(scope), 0.001
    # The loop may stop after this, so the tasks of the scopes around must have ended too.
    around = [] if owned.here() else [s for s in scope.enclosing() if not s.is_shielded]
    others = [reaper for reaper in map(_reaper_of, around) if reaper]
    while (own and not own.finished.is_set()) or not all(r.tasks_are_gone for r in others):
        await asyncio.sleep(pause)
        pause = min(0.02, pause * 1.2)


def _reaper_of(scope: Scope) -> Reaper | None:
    if scope.family is None or scope.family.trigger is None:
        return None
    scope.family._wake_reaper()
    return scope.family.reaper


def _note_waits(scope: Scope, stack: list[FrameType]) -> None:
    if scope.family or any(map(is_chosen_wait, stack)):
        ensure(scope).note_waits(stack)


hooks.note_waits, hooks.owned_work_here = _note_waits, owned.here


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
