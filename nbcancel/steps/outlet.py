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
