"""The examples of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
PAGES = {path.name: path for path in _PATHS}


def blocks(page):
    """The language and the text of each of a page's fenced blocks."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def examples(page, language="python"):
    found = [text for kind, text in blocks(page) if kind == language]
    assert found, f"{page} has no {language} example"
    return found
