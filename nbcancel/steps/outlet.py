"""Where a step's output goes."""

from __future__ import annotations

import sys
from typing import Literal

Stream = Literal["stdout", "stderr"]


class Outlet:
    """This process's streams. In a notebook, a subclass writes to the step's own cell."""

    def write(self, stream: Stream, text: str) -> None:
        """Any thread may call this."""
        file = sys.stdout if stream == "stdout" else sys.stderr
        if file is not None:
            file.write(text)
            file.flush()

    def say(self, text: str, stream: Stream = "stderr") -> None:
        """Write words of nbcancel's own. A script's stdout is left to the script."""
        self.write("stderr", text)

    def mention(self, text: str) -> None:
        """Show a line of harmless news, apart from what the work itself prints."""
        self.say(f"{text}\n")
