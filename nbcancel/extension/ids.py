"""The IDs by which ``%cancel``, ``%wait`` and ``%take --from`` find work.

``[4]`` is the work of cell [4], ``id=4`` is the step with that id, and other text is the name of
background work. A bare ``4`` is a step's id too, but users see only the numbers of cells, so it may
be meant as one: see ``_by_bare_number``.

Invariant: a word that is an ID or an argument of those magics is never read as a name.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from IPython.core.error import UsageError

from nbcancel._util import list_names
from nbcancel.steps import Step

ALL = "all"
_NUMBER = re.compile(r"\[(?P<cell>[0-9]+)\]|id=(?P<id>[0-9]+)|(?P<bare>[0-9]+)")
_NEEDS_NO_QUOTES = re.compile(r"[\w .-]+")


def read_name(words: list[str]) -> str:
    """The value of ``--name``, which is refused unless it can serve as an ID."""
    name = " ".join(" ".join(words).split())
    if why := _why_no_name(name):
        raise UsageError(f"--name cannot be {name!r}, as {why}. Use a word, as in: --name search")
    return name


def _why_no_name(name: str) -> str:
    parts = split_list([name])
    flags = [word for word in name.split() if word.startswith("-") and word != "-"]
    if not parts:
        return "that is blank"
    if flags:
        return f"%cancel and %wait would take {flags[0]} for a flag"
    if all(part == ALL or _NUMBER.fullmatch(part) for part in parts):
        meaning = "all running work" if ALL in parts else "the number of a cell"
        return f"%cancel and %wait would take that for {'a list' if parts[1:] else meaning}"
    return ""


def split_list(words: list[str]) -> list[str]:
    """The items of a list that has spaces or commas between them."""
    return " ".join(words).replace(",", " ").split()


def name_or_id_of(step: Step) -> str:
    """The ID to suggest for new work: a name is the same each time that the notebook is run."""
    return step.name if step.is_named and _NEEDS_NO_QUOTES.fullmatch(step.name) else step.magic_id


def list_titles(steps: list[Step]) -> str:
    """Their titles, in which the user finds their IDs."""
    return list_names(dict.fromkeys(step.title for step in steps))


def subject(step: Step) -> str:
    """Its title, to begin a sentence with."""
    return step.title[0].upper() + step.title[1:]


def find_steps(
    steps: list[Step],
    words: list[str],
    *,
    if_unknown: Callable[[str], str],
    is_at_stake: Callable[[Step], bool] = lambda step: False,
) -> list[Step]:
    """Those of ``steps``, which are oldest first, that the words mean.

    ``if_unknown`` words the error for an ID that means none of them. A bare number is refused if
    it could mean either of two steps that are both at stake.
    """
    named = {s.name: s for s in steps if s.is_background and not _why_no_name(s.name)}
    if " ".join(words) in named:  # --name needs no quotes either
        words = [" ".join(words)]
    keys = [key for word in words for key in ([word] if word in named else split_list([word]))]
    found: list[Step] = []
    for key in keys or [" ".join(words)]:
        meant = [named[key]] if key in named else _by_number(steps, key, is_at_stake)
        if not meant:
            raise UsageError(if_unknown(f"cell {key}" if key.startswith("[") else repr(key)))
        found += meant
    return list(dict.fromkeys(found))


def _by_number(steps: list[Step], key: str, is_at_stake: Callable[[Step], bool]) -> list[Step]:
    if not (match := _NUMBER.fullmatch(key)):
        return []
    number = int(match["cell"] or match["id"] or match["bare"])
    by_id = [step for step in steps if step.id == number]
    of_cell = [step for step in steps if step.cell_number == number]
    by_cell = list(filter(_is_background_or_unfinished, of_cell)) or of_cell[-1:]
    if match["id"]:
        return by_id
    if match["cell"] or not by_id:
        return by_cell
    return by_id if by_id[0] in by_cell else _by_bare_number(by_id[0], by_cell, is_at_stake)


def _by_bare_number(
    step: Step, by_cell: list[Step], is_at_stake: Callable[[Step], bool]
) -> list[Step]:
    """Choose between the step with that id, and the work of another cell with that number."""
    if is_at_stake(step) and any(map(is_at_stake, by_cell)):
        exact = f"id={step.id}" if step.cell_number is None else step.magic_id
        raise UsageError(
            f"nothing was done, as {step.id} could mean {by_cell[0].title} or {step.title}. "
            f"Write {by_cell[0].magic_id} for the first, or {exact} for the second."
        )
    means_cell = any(each.is_background for each in by_cell)
    return by_cell if means_cell and not _is_background_or_unfinished(step) else [step]


def _is_background_or_unfinished(step: Step) -> bool:
    return step.is_background or not step.done()
