"""Where a step's output goes."""

from __future__ import annotations

import sys
from typing import Literal

Stream = Literal["stdout", "stderr"]


class Outlet:
    """This process's streams. In a notebook, a subclass writes to the step's own cell."""

    #: Whether the user has a front end's buttons, rather than Ctrl-C.
    has_buttons = False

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

    def advise(self, key: object, text: str) -> None:
        """Show advice in place of what ``key`` had shown, if that can be taken back."""
        if text:
            self.say(f"nbcancel: {text}\n")
