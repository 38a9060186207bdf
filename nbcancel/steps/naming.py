"""What a step is called in messages, in the panel and in magics.

Users see a cell's number and never its step's id. So only a call through a session goes by its id.
"""

from __future__ import annotations


class StepNames:
    """That part of a step."""

    id: int
    name: str
    #: The number that the notebook shows beside its cell, and whether ``--name`` has named that.
    cell_number: int | None = None
    is_named = False
    #: False for what only serves other work, such as a worker's start. Recent leaves that out.
    is_users_work = True
    #: What messages call a step that nbcancel has made for itself, whose id the user never saw.
    purpose = ""
    #: Whether it is, or works for, a front end's own query. That is not listed, and says nothing.
    is_query = False

    @property
    def title(self) -> str:
        """What messages call it."""
        if self.is_query or self.purpose:
            return self.purpose or "a query of the front end"
        has_name = self.is_named or self.cell_number is None
        return f'{self.label} ("{self.name}")' if has_name else self.label

    @property
    def magic_id(self) -> str:
        """What ``%cancel`` and the like know it by. Unlike a name, no later cell can take it."""
        return str(self.id) if self.cell_number is None else f"[{self.cell_number}]"

    @property
    def label(self) -> str:
        """What stands before its name in a list."""
        if self.purpose:
            return "nbcancel:"
        return f"step {self.id}" if self.cell_number is None else f"cell [{self.cell_number}]"

    def mark_as_ours(self, purpose: str = "") -> None:
        """Say that nbcancel has made it for itself."""
        self.is_users_work, self.purpose = False, purpose or f"the request to {self.name}"
