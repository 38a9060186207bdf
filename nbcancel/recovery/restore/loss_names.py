"""Puts losses into words, with the names of the user's variables that lead to them."""

from __future__ import annotations

from typing import Any

from nbcancel._util import Loss
from nbcancel.kernel.hidden_references import is_ipythons_own

from .live_objects import reach


def describe(losses: list[Loss], shell: Any) -> list[str]:
    """A line for each kind of loss."""
    holders: dict[int, list[str]] = {
        id(loss.thing): [] for loss in losses if loss.thing is not None
    }
    for name, value in shell.user_ns.copy().items() if holders else ():
        if not is_ipythons_own(shell, name):
            # One that is lost itself needs no word about its parts.
            parts = {id(value)} if id(value) in holders else reach([value]).keys()
            for key in holders.keys() & parts:
                holders[key].append(name)
    lines: dict[tuple[str, str], dict[str, None]] = {}
    for loss in losses:
        names = holders.get(id(loss.thing), [])
        if names or loss.thing is None or loss.is_always_told:
            lines.setdefault((loss.what, loss.remedy), {}).update(dict.fromkeys(names))
    return [
        f"Not kept: {f'{_joined(names)} ({what})' if names else what}. {remedy}".strip()
        for (what, remedy), names in lines.items()
    ]


def _joined(names: dict[str, None]) -> str:
    return ", ".join(names)
