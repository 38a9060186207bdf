"""The examples of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert found, f"{page} has no {language} example"
    return found
