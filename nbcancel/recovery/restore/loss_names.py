"""Adds to losses the names of the user's variables that lead to them."""

from __future__ import annotations

from typing import Any

from nbcancel._util import Loss
from nbcancel.kernel.hidden_references import is_ipythons_own

from .live_objects import reach


def with_names(losses: list[Loss], shell: Any) -> list[Loss]:
    """One loss of each kind, whose ``what`` begins with the variables that it concerns."""
    holders: dict[int, list[str]] = {
        id(loss.thing): [] for loss in losses if loss.thing is not None
    }
    for name, value in shell.user_ns.copy().items() if holders else ():
        if not is_ipythons_own(shell, name):
            # One that is lost itself needs no word about its parts.
            parts = {id(value)} if id(value) in holders else reach([value]).keys()
            for key in holders.keys() & parts:
                holders[key].append(name)
    kinds: dict[tuple[str, str], dict[str, None]] = {}
    for loss in losses:
        names = holders.get(id(loss.thing), [])
        if names or loss.thing is None or loss.is_always_told:
            kinds.setdefault((loss.what, loss.remedy), {}).update(dict.fromkeys(names))
    return [
        Loss(f"{', '.join(names)} ({what})" if names else what, remedy, names=(*names,))
        for (what, remedy), names in kinds.items()
    ]
