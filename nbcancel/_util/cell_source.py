"""A cell as the user sees it: its name, and where the lines of its compiled code are."""

from __future__ import annotations

import re
from types import CodeType

_LONGEST_QUOTE = 200
_NAME_LENGTH = 60
_IMPORTS = re.compile(
    r"^(%load_ext|(from \S+ )?import) (\([^)]*\)|[\w., *]+)( *#.*)?$", re.MULTILINE
)
_CONTINUED_COMMAND = re.compile(r"\s*([\w, ]+=\s*)?[!%].*\\\s*")


class CellSource:
    """One cell's text."""

    def __init__(self, code: str) -> None:
        self._lines = re.split(r"\r?\n", code.rstrip())

    @property
    def has_magic(self) -> bool:
        """Whether a cell magic compiles the rest by itself. That of ``%%timeout`` does not."""
        return bool(re.match(r"\s*%%(?!timeout)", "\n".join(self._lines)))

    def place(self, first: int, last: int, *, in_body: bool = False) -> str:
        """As in "at line 3: model.fit(x)". ``in_body`` counts from below the cell's magics."""
        numbers = self._compiled(self._end_of_magics() if in_body or self.has_magic else 0)
        if self.has_magic and not in_body and first:  # anywhere in the body
            first, last = 1, len(numbers)
        if not 0 < first <= last <= len(numbers):
            return ""
        # As in a traceback, the count begins at the first line that is not blank.
        start, end = (numbers[each - 1] - self._compiled(0)[0] + 1 for each in (first, last))
        where = f"at line {start}" if start == end else f"in lines {start} to {end}"
        if start != end and self.has_magic and not in_body:  # of which the first is no likelier
            return where
        return f"{where}: {self._lines[numbers[first - 1] - 1].strip()[:_LONGEST_QUOTE]}"

    def line(self, compiled: int) -> tuple[int, str]:
        """The number that a line of the compiled code has in the text, and that line."""
        numbers = self._compiled(0)
        if not 0 < compiled <= len(numbers):
            return compiled, ""
        return numbers[compiled - 1], self._lines[numbers[compiled - 1] - 1]

    def _end_of_magics(self) -> int:
        end = 0
        while (below := self._compiled(end)) and self._lines[below[0] - 1].lstrip()[:2] == "%%":
            end = below[0]
        return end

    def _compiled(self, after: int) -> list[int]:
        """The lines that IPython keeps: it drops leading blank ones, and joins a long command."""
        numbers, is_continued = list[int](), False
        for number, line in enumerate(self._lines[after:], after + 1):
            if not is_continued and (numbers or line.strip()):
                numbers.append(number)
            ends_open = line.rstrip().endswith("\\")
            is_continued = ends_open if is_continued else bool(_CONTINUED_COMMAND.fullmatch(line))
        return numbers


def magics_body(statement: CodeType) -> str | None:
    """The text below a cell magic, if the statement is what IPython has made of one."""
    if statement.co_names[-2:] != ("get_ipython", "run_cell_magic"):
        return None
    return next((text for text in reversed(statement.co_consts) if type(text) is str), None)


def name_of(raw_cell: str) -> str:
    """Its first line that says something: many cells begin with the same imports."""
    lines = [line.strip() for line in raw_cell[:2000].splitlines()]
    code = [line for line in lines if line and not line.startswith(("#", "%%"))]
    telling = _IMPORTS.sub("", "\n".join(code)).split("\n")
    name = next(filter(None, (*telling, *code, *lines)), "cell")
    return name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
