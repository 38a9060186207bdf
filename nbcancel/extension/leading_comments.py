"""Lets comments stand above ``%%step`` and ``%%timeout``, where IPython would find no magic."""

from __future__ import annotations

import re

_OUR_MAGIC = re.compile(r"%%(step|timeout)(\s|$)")


def move_below_the_magic(lines: list[str]) -> list[str]:
    """An IPython input transformer. The lines of the body keep their numbers."""
    for index, line in enumerate(lines):
        if _OUR_MAGIC.match(line):
            return [line, *lines[:index], *lines[index + 1 :]]
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines
