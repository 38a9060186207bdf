"""Turns the line numbers of a cell's compiled code into places in the cell as the user sees it."""

from __future__ import annotations

import re

_LONGEST_QUOTE = 200
_CONTINUED_COMMAND = re.compile(r"\s*([\w, ]+=\s*)?[!%].*\\\s*")


class CellSource:
    """One cell's text."""

    def __init__(self, code: str) -> None:
        self._lines = re.split(r"\r?\n", code)

    @property
    def has_magic(self) -> bool:
        """Whether a cell magic compiles the rest by itself. That of ``%%timeout`` does not."""
        return bool(re.match(r"\s*%%(?!timeout)", "\n".join(self._lines)))

    def place(self, first: int, last: int, *, in_body: bool = False) -> str:
        """As in "at line 3: model.fit(x)". ``in_body`` counts from below the cell's magic."""
        numbers = self._compiled(self._compiled(0)[0] if in_body else 0)
        if not 0 < first <= last <= len(numbers):
            return ""
        # As in a traceback, the count begins at the first line that is not blank.
        start, end = (numbers[each - 1] - self._compiled(0)[0] + 1 for each in (first, last))
        where = f"at line {start}" if start == end else f"in lines {start} to {end}"
        return f"{where}: {self._lines[numbers[first - 1] - 1].strip()[:_LONGEST_QUOTE]}"

    def _compiled(self, after: int) -> list[int]:
        """The lines that IPython keeps: it drops leading blank ones, and joins a long command."""
        numbers, is_continued = list[int](), False
        for number, line in enumerate(self._lines[after:], after + 1):
            if not is_continued and (numbers or line.strip()):
                numbers.append(number)
            ends_open = line.rstrip().endswith("\\")
            is_continued = ends_open if is_continued else bool(_CONTINUED_COMMAND.fullmatch(line))
        return numbers
