"""What is shown about steps and devices, as rows of plain text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nbcancel._util import format_duration
from nbcancel.steps import DeviceStatus, Step

STEP_HEADINGS = ("Work", "Name", "Device", "State", "Elapsed", "Details")
FRAMEWORKS, ONLY_THERE = "Frameworks", "Only in the worker"
DEVICE_HEADINGS = ("Device", "State", "Process", "Memory", FRAMEWORKS, ONLY_THERE)

Cells = Sequence[str]


def step_row(step: Step) -> Cells:
    details = [step.summary, *step.facts[-2:]] if step.done() else []
    if step.progress:
        done, total = step.progress
        details.insert(0, f"{done:,.0f} of {total:,.0f}" if total else f"{done:,.0f} done")
    state = step.state.replace("_", " ")
    elapsed = format_duration(step.elapsed)
    return step.label, step.name, step.device, state, elapsed, " ".join(filter(None, details))


def device_row(status: DeviceStatus) -> Cells:
    memory = "" if status.memory_bytes is None else f"{status.memory_bytes / 1e6:,.0f} MB"
    lists = (status.runtimes, status.residents)
    pids = ", ".join(map(str, status.pids))
    return status.name, status.state, pids, memory, *(", ".join(names) for names in lists)


def as_text(headings: Cells, rows: Iterable[Cells]) -> str:
    # Control characters in a name would otherwise be commands to the terminal.
    table = [[_printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
