"""What the user is told before and after a recovery."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nbcancel._util import Loss, list_names
from nbcancel.steps import Report, Step, front_end
from nbcancel.steps.report import AS_BEFORE, not_kept
from nbcancel.supervisor.protocol import Order

ARCHIVED = "memory was short, so the variables had been saved to disk"
SET_ORDER = Loss(
    "the order of the strings in a set (Python has a new hash seed)",
    "Use sorted() for a fixed order.",
)
OLD_MEMORY_STAYS = (
    "Not freed: the memory in use before this restart, on GPUs too, as nbcancel was loaded late. "
    "Only Restart Kernel frees that."
)
_MOST_NAMES = 12
_OUTSIDE = "Files that it wrote stay written, as do its changes to databases and servers."


class CannotRestart(Exception):
    """Why the kernel was left as it is. If it ``is_for_memory``, freeing some may help."""

    def __init__(self, why: str, *, is_for_memory: bool = False) -> None:
        super().__init__(why)
        self.is_for_memory = is_for_memory


class Losses(NamedTuple):
    """What a recovery costs: the lines that tell of it, and the variables that they name."""

    lines: list[str]
    variables: list[str]

    @classmethod
    def of(cls, losses: list[Loss]) -> Losses:
        """They must have been through ``with_names``."""
        lines = [not_kept(loss.what, loss.remedy) for loss in losses]
        return cls(lines, [name for loss in losses for name in loss.names])


def listed(names: Iterable[str]) -> str:
    return list_names(names, _MOST_NAMES)


def by_cause(lost: dict[str, str]) -> list[str]:
    """Every name, however many: this is the only place where the user learns of them."""
    grouped: dict[str, list[str]] = {}
    for name, cause in lost.items():
        grouped.setdefault(cause, []).append(name)
    return [f"{', '.join(names)} ({cause})" for cause, names in grouped.items()]


def in_use(libraries: str) -> str:
    """The reason for a restart, if those cannot go on in a snapshot."""
    return f"this notebook uses {libraries}"


def advice(why: str | None, runtimes: list[str]) -> str:
    """What a force would do: restart, if there is a reason ``why``, and otherwise roll back."""
    stuck = "If it is stuck in native code, your variables then"
    if not why:
        return f"{stuck} go back to how they were before it."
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
        f"nbcancel was loaded late ({why}). Stop works, but on Windows the first force or full "
        "reset then cannot free the memory in use until then, on GPUs too. To have it freed, load "
        "nbcancel in the first cell."
    )


def no_supervisor(cause: str) -> str:
    return (
        f"nbcancel could not start its helper process ({cause}). Stop works, but a crash loses "
        "your variables, and native code that blocks all of Python (holds the GIL) cannot be "
        "forced. Run %reload_ext nbcancel to try again."
    )


def without_recovery(why: str) -> str:
    return (
        "That interrupts its clean-up code too. Native code must return first, as it cannot be "
        f"forced with {why}; under %%step it always can."
    )


def whereabouts(step: Step) -> str:
    """Where an abandoned cell was, as it has no traceback to say so."""
    seen = step.activity(with_children=False)
    return f"at {seen.place}: {seen.source}" if seen.source else ""


def after_crash(error: BaseException, losses: Losses, why_restart: str = "") -> BaseException:
    """The supervisor's error, with what has become of the variables below its first line."""
    headline, *causes = str(error).split("\n")
    details = [*causes, *_restarted(why_restart)]
    report = Report("", AS_BEFORE, losses.variables, _OUTSIDE, losses.lines, details)
    return type(error)(f"{headline}\n{report}")


def after_rollback(
    step: Step, order: Order, place: str, losses: Losses, unsalvaged: list[str]
) -> Report:
    report = _after_force(step.title, AS_BEFORE, place or order.place, losses)
    if step.salvaged:
        how = "Run %take to see those and choose."
        report.details += [f"Saved from it, but perhaps half done: {listed(step.salvaged)}. {how}"]
    if unsalvaged:
        report.warnings.append(f"Could not be saved from it: {listed(unsalvaged)}.")
    return report


def after_restart(title: str, place: str, losses: Losses, why: str, *, rolled_back: bool) -> Report:
    state = AS_BEFORE if rolled_back else "as the cell left them"
    report = _after_force(title, state, place, losses)
    report.details += _restarted(why)
    return report


def _after_force(title: str, state: str, place: str, losses: Losses) -> Report:
    stuck = f"It was stuck in native code {place}" if place else "It was stuck in native code."
    event = f"{title} was forced to stop."
    return Report(event, state, losses.variables, _OUTSIDE, losses.lines, [stuck])


def _restarted(why: str) -> list[str]:
    return [f"Python was restarted ({why})."] if why else []
