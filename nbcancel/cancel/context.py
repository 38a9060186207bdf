"""What is current for this thread or asyncio task: its manager, its scope and its step.

Each block that changes any of them pushes a layer onto a context variable. So a task, or a thread
that runs in a copied context, starts out with the layer of the code that made it.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from .delivery.scope import Scope, ScopedStep
from .state import CancelState


@dataclass(slots=True, eq=False, repr=False)
class CancelContext:
    """One immutable layer. The three managers differ only in shields and ``with manager:``.

    ``visible`` is what ``context()`` gives, ``checked`` is what ``checkpoint()`` looks at, and
    ``owner`` is what new work belongs to. ``chosen`` is set by ``with manager:``.
    """

    visible: CancelState | None
    checked: CancelState | None
    owner: CancelState | None
    scope: Scope | None
    step: ScopedStep | None
    chosen: CancelState | None
    outer: CancelContext | None


NOTHING = CancelContext(None, None, None, None, None, None, None)
_current: ContextVar[CancelContext] = ContextVar("nbcancel", default=NOTHING)
current, set_current, reset_current = _current.get, _current.set, _current.reset


def push(
    visible: CancelState | None,
    checked: CancelState | None,
    owner: CancelState | None,
    scope: Scope | None,
    step: ScopedStep | None,
    chosen: CancelState | None = None,
) -> CancelContext:
    """Make a new layer current, until ``pop``."""
    layer = CancelContext(visible, checked, owner, scope, step, chosen, current())
    _current.set(layer)
    return layer


def pop(layer: CancelContext) -> None:
    _current.set(layer.outer or NOTHING)


def live() -> CancelContext:
    """The current layer, less those of ended scopes: a task's context outlives its cell."""
    layer = current()
    while layer.scope and not layer.scope.is_open and not layer.chosen and layer.outer:
        layer = layer.outer
    return layer


def owner() -> CancelState | None:
    """The manager that work started now belongs to, or None outside all steps.

    Work started in a shield, or by a handler that is cleaning up after ``Cancelled``, gets a
    manager that the first cancel does not reach. Adapters should listen to this one.
    """
    layer = live()
    manager = layer.owner
    if manager is not None and manager.level and layer.scope and layer.scope.delivered:
        return manager.for_cleanup()
    return manager
