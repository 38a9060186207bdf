"""Reading the arguments of magics. Every mistake is a one-line ``UsageError``."""

from __future__ import annotations

import argparse
import re
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from nbcancel._util import parse_timeout

_NO_VALUE = re.compile(r"argument (\S+): expected (?:at least )?one argument")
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
        message = _NO_VALUE.sub(r"\1 needs a value that does not look like a flag", message)
        raise UsageError(f"{message} (usage: {self._synopsis})")


def read_timeout(text: str) -> float | None:
    try:
        return parse_timeout(text.partition("#")[0].strip().strip("'\""))
    except ValueError as error:
        raise UsageError(str(error)) from None
