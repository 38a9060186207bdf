"""What the user is told before and after a recovery."""

from __future__ import annotations

from collections.abc import Iterable

from nbcancel._util import list_names
from nbcancel.steps import Step, front_end
from nbcancel.supervisor.protocol import Order

ARCHIVED = "memory was short, so they had been saved to disk"
SET_ORDER = "the order in which sets of strings iterate"
NEW_HASH_SEED = f"Not kept: {SET_ORDER}. Use sorted() to fix one."
OLD_MEMORY_STAYS = (
    "Not freed: the old interpreter's memory, on GPUs too, as nbcancel was loaded late. "
    "Only Restart frees that."
)
_MOST_NAMES = 12
_OUTSIDE = "What the cell did outside this process (files, databases, requests) stands."


class CannotRestart(Exception):
    """Why the kernel was left as it is."""

    @property
    def is_for_memory(self) -> bool:
        return "memory" in str(self).lower()


def listed(names: Iterable[str]) -> str:
    return list_names(names, _MOST_NAMES)


def with_causes(lost: dict[str, str]) -> str:
    """Every name, however many, by cause: this is the only place where the user learns of them."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in lost.items():
        by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{', '.join(names)} ({cause})" for cause, names in by_cause.items())


def advice(why: str | None, runtimes: list[str]) -> str:
    """What a force would do: restart, if there is a reason ``why``, and otherwise roll back."""
    stuck = "If it is stuck in native code, your variables then"
    if not why:
        return (
            f"{stuck} go back to how they were before it. Threads do not survive that, nor do the "
            "connections and writable files that the cell has used."
        )
    may_use_gpu = set(runtimes) - {"Polars"}
    gpu = " So are GPU values that can no longer be read." if may_use_gpu else ""
    return (
        f"{stuck} are saved, and come back in a restarted Python ({why}). Those that cannot be "
        f"saved are lost, with all threads and workers.{gpu}"
    )


def forecast(losses: list[str], why_restart: str = "") -> str:
    """``losses`` are the lines that the report would have."""
    way = why_restart and f"restart Python with your variables ({why_restart}), and "
    cost = "cost this:" if losses else "lose nothing from before the cell."
    return "\n".join([f"Forcing it now would {way}{cost}", *losses])


def advice_with_gil_held(why: str | None, runtimes: list[str], *, has_snapshot: bool) -> str:
    if has_snapshot:
        return advice(why, runtimes)
    return f"It cannot be forced until its native call returns: {why}."


def loaded_late(why: str, is_unavoidable: bool) -> str:
    reach = " VS Code's Stop also reaches the processes of earlier cells."
    advice = "" if is_unavoidable else " To cover those too, load nbcancel in the first cell."
    return (
        f"nbcancel was loaded while {why}. Stop works, and most crashes keep your variables. "
        "They are lost if the kernel is killed, C code calls exit() or a thread overflows its "
        f"stack.{reach * front_end.signals_descendants}{advice}"
    )


def stays_in_first_process(why: str) -> str:
    return (
        f"nbcancel was loaded late ({why}). Stop works, but on Windows the first force or deep "
        "reset then cannot free this interpreter's memory, on GPUs too. To have it freed, load "
        "nbcancel in the first cell."
    )


def no_supervisor(cause: str) -> str:
    return (
        f"nbcancel could not start its supervisor ({cause}). Stop works, but a cell that holds the "
        "GIL cannot be forced, and a crash loses your variables. Run %reload_ext nbcancel to try "
        "again."
    )


def without_recovery(why: str) -> str:
    return (
        "That interrupts its clean-up code too. Native code must return first, as it cannot be "
        f"forced with {why}; under %%step it always can."
    )


def whereabouts(step: Step) -> list[str]:
    """Where an abandoned cell was, as it has no traceback to say so."""
    seen = step.activity(with_children=False)
    return [f"It was at {seen.place}: {seen.source}"] if seen.source else []


def stuck_at(told: list[str], order: Order) -> list[str]:
    """What the kernel has told, or else what the supervisor knows."""
    return told or ([f"It was {order.place}"] if order.place else [])


def after_crash(error: BaseException, losses: list[str], why_restart: str = "") -> BaseException:
    """The supervisor's error, with what has become of the variables."""
    moved = why_restart and f", and have moved to a fresh interpreter ({why_restart})"
    fate = f"Your variables are as they were before it{moved}. Files that it wrote stay written."
    return type(error)("\n".join([str(error), fate, *losses]))


def after_rollback(step: Step, stuck_at: list[str], gone: list[str], unsalvaged: list[str]) -> str:
    lines = [
        f"{step.title} was stuck in native code and has been abandoned. Variables are rolled back "
        f"to how they were before it. {_OUTSIDE}",
        *stuck_at,
        *gone,
    ]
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
