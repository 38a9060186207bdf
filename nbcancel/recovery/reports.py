"""What the user is told before and after a recovery."""

from __future__ import annotations

from collections.abc import Iterable

from nbcancel._util import list_names
from nbcancel.steps import Step

_MOST_NAMES = 12
_OUTSIDE = "What the cell did outside this process (files, databases, requests) stands."


class CannotRestart(Exception):
    """Why the kernel was left as it is."""


def listed(names: Iterable[str]) -> str:
    return list_names(names, _MOST_NAMES)


def with_causes(lost: dict[str, str]) -> str:
    """Every name, however many, by cause: this is the only place where the user learns of them."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in lost.items():
        by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{', '.join(names)} ({cause})" for cause, names in by_cause.items())


def of_kind(kind: str, names: list[str]) -> list[str]:
    """One loss that lists ``names``, or none if there are none."""
    return [f"{kind} {listed(names)}"] if names else []


def advice(why: str | None, runtimes: list[str]) -> str:
    """What a force would do: restart, if there is a reason ``why``, and otherwise roll back."""
    if not why:
        return (
            "Press Stop again, or Force stop, to force it. If it is in native code, the cell is "
            "then abandoned: variables go back to how they were before it, and threads, open "
            "connections and files that are being written do not survive."
        )
    may_use_gpu = set(runtimes) - {"Polars"}
    gpu = " GPU values that can no longer be read are lost too." if may_use_gpu else ""
    return (
        "Press Stop again, or Force stop, to force it. If it is in native code, the variables then "
        f"move to a fresh interpreter ({why}). Those that cannot be pickled are lost, and so are "
        f"threads, connections and workers.{gpu}"
    )


def without_recovery(why: str) -> str:
    return (
        "Press Stop again, or Force stop, to interrupt its clean-up code too. Native code must "
        f"return first, as it cannot be forced with {why}; under %%step it always can."
    )


def whereabouts(step: Step) -> list[str]:
    """Where an abandoned cell was, as it has no traceback to say so."""
    seen = step.activity(with_children=False)
    return [f"It was at {seen.place}: {seen.source}"] if seen.source else []


def after_rollback(step: Step, stuck_at: list[str], gone: list[str], unsalvaged: list[str]) -> str:
    lines = [
        f"{step.title} was stuck in native code and has been abandoned. Variables are rolled back "
        f"to how they were before it. {_OUTSIDE}",
        *stuck_at,
    ]
    if gone:
        lines.append(f"Did not survive: {'; '.join(gone)}.")
    if step.salvaged:
        how = step.how_to_take("salvaged")
        lines.append(f"Saved from the abandoned cell: {listed(step.salvaged)}. {how}")
    if unsalvaged:
        lines.append(f"Could not be saved from it: {listed(unsalvaged)}.")
    return "\n".join(lines)


def after_restart(title: str, why: str, rolled_back: bool) -> str:
    state = "rolled back to how they were before it" if rolled_back else "as the cell left them"
    return (
        f"nbcancel: {title} was stuck in native code and has been abandoned. The variables have "
        f"moved to a fresh interpreter ({why}), {state}. {_OUTSIDE}"
    )
