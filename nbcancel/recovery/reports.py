"""What the user is told before and after a rescue."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nbcancel._util import list_names
from nbcancel.steps import Step

if TYPE_CHECKING:
    from .departure import Manifest

_MOST_NAMES = 12
_GPU_RUNTIMES = {"PyTorch", "CuPy"}
_OUTSIDE = "What the cell did outside this process (files, databases, requests) stands."


def listed(names: Iterable[str]) -> str:
    return list_names(names, _MOST_NAMES)


def with_causes(lost: dict[str, str]) -> str:
    """Every name, however many: this is the only place where the user learns of them."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in lost.items():
        by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{', '.join(names)} ({cause})" for cause, names in by_cause.items())


def uses_gpu(runtimes: list[str]) -> bool:
    return bool(_GPU_RUNTIMES & set(runtimes))


def before_resuming() -> str:
    return (
        "Press Stop again, or Force stop, to force it. If it is in native code, the cell is then "
        "abandoned: variables go back to how they were before it, and threads, open connections "
        "and files that are being written do not survive."
    )


def before_carrying(why: str, runtimes: list[str]) -> str:
    may_use_gpu = set(runtimes) - {"Polars"}
    gpu = " GPU values that can no longer be read are lost too." if may_use_gpu else ""
    return (
        "Press Stop again, or Force stop, to force it. If it is in native code, the variables then "
        f"move to a fresh interpreter ({why}). Those that cannot be pickled are lost, and so are "
        f"threads, connections and workers.{gpu}"
    )


def without_rescue(why: str) -> str:
    return (
        "Press Stop again, or Force stop, to interrupt its clean-up code too. Native code must "
        f"return first, as it cannot be forced with {why}; under %%step it always can."
    )


def whereabouts(step: Step) -> list[str]:
    """An abandoned cell has no traceback to say where it was."""
    seen = step.activity(with_children=False)
    return [f"It was at {seen.place}: {seen.source}"] if seen.source else []


def after_resuming(
    title: str, stuck_at: list[str], gone: list[str], salvaged: str, unsalvaged: list[str]
) -> str:
    lines = [
        f"{title} was stuck in native code and has been abandoned. Variables are rolled back to "
        f"how they were before it. {_OUTSIDE}",
        *stuck_at,
    ]
    if gone:
        lines.append(f"Did not survive: {'; '.join(gone)}.")
    if salvaged:
        lines.append(f"Saved from the abandoned cell: {salvaged}")
    if unsalvaged:
        lines.append(f"Could not be saved from it: {listed(unsalvaged)}.")
    return "\n".join(lines)


def after_carrying(title: str, why: str, rolled_back: bool) -> str:
    state = "rolled back to how they were before it" if rolled_back else "as the cell left them"
    return (
        f"nbcancel: {title} was stuck in native code and has been abandoned. The variables have "
        f"moved to a fresh interpreter ({why}), {state}. {_OUTSIDE}"
    )


def of_the_move(manifest: Manifest, ended: list[str]) -> list[str]:
    lines = []
    if manifest.on_host:
        lines.append(f"Kept as host copies, for .fetch(): {', '.join(manifest.on_host)}.")
    if manifest.lost:
        lines.append(f"Lost: {with_causes(manifest.lost)}.")
    if ended:
        lines.append(f"Did not survive: {listed(ended)}.")
    if manifest.new_versions:
        lines.append(f"Now in the version that is on disk: {manifest.new_versions}.")
    return lines
