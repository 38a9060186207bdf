"""Reading the arguments of magics. Every mistake is a one-line ``UsageError``."""

from __future__ import annotations

import argparse
import re
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from nbcancel._util import parse_timeout
from nbcancel.steps import BaseSession, Step

_MOST_IDS_LISTED = 20
_QUOTED_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#\s.*""")


class Parser(argparse.ArgumentParser):
    """The parser of one magic's line."""

    def __init__(self, magic: str, usage: str) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)
        self._synopsis = f"{magic} {usage}".strip()

    def parse_line(self, line: str) -> argparse.Namespace:
        # argparse would take the "-5s" of "--timeout -5s" for a flag, and hide the real mistake.
        line = re.sub(r"(--timeout|--keep-alive)\s+(?=-[\d.])", r"\1=", line)
        line = _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", line)
        words = shlex.shlex(line, posix=True)
        words.whitespace_split, words.escape, words.commenters = True, "", ""
        try:
            return self.parse_intermixed_args(list(words))
        except ValueError as error:
            self.error(str(error).lower())

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (usage: {self._synopsis})")


def read_timeout(text: str) -> float | None:
    try:
        return parse_timeout(text.partition("#")[0].strip().strip("'\""))
    except ValueError as error:
        raise UsageError(str(error)) from None


def find_steps(session: BaseSession, words: list[str], caller: Step | None) -> list[Step]:
    """Each word is an id, or the name of a background step: the newest, if several have it."""
    known = {str(step.id): step for step in session.steps if step is not caller}
    steps = {step.name: step for step in known.values() if step.is_background} | known
    if " ".join(words) in steps:  # --name needs no quotes either
        words = [" ".join(words)]
    keys = [key for w in words for key in ([w] if w in steps else w.replace(",", " ").split())]
    for key in keys:
        if key not in steps:
            raise UsageError(f"there is no step {key!r}; {_describe_ids(known)}")
    return [steps[key] for key in keys]


def _describe_ids(known: dict[str, Step]) -> str:
    def latest(done: bool) -> str:
        ids = [key for key, step in known.items() if step.done() == done]
        return ", ".join(ids[-_MOST_IDS_LISTED:]) or "none"

    return f"unfinished steps: {latest(False)}; latest finished steps: {latest(True)}"
