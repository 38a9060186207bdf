"""``%config NbCancel``."""

from __future__ import annotations

from typing import Any

from traitlets import Bool, Enum, TraitError, TraitType
from traitlets.config import Configurable

from nbcancel._util import Duration, parse_duration


class _Duration(TraitType[Duration, Duration]):
    info_text = "seconds, or text such as '500ms' or '2m'"

    def validate(self, owner: Any, value: Any) -> Any:
        try:
            parse_duration(value)
        except (TypeError, ValueError) as error:
            raise TraitError(f"NbCancel.{self.name}: {error}") from None
        return value


class NbCancel(Configurable):
    """The extension's settings."""

    timeout = _Duration(
        0, allow_none=True, help="The deadline of every cell and background step; 0 means never."
    ).tag(config=True)
    grace = _Duration(
        2, help="How long work may clean up after a timeout before it is forced."
    ).tag(config=True)
    shield_limit = _Duration(
        60, help="How long a deadline waits for a nbcancel.shield() block."
    ).tag(config=True)
    snapshot = Enum(
        ["auto", "off"],
        "auto",
        help="Whether to fork the kernel before each plain cell, so that it can always be forced.",
    ).tag(config=True)
    auto_panel = Bool(
        True, help="Whether a cell that has run for a second shows its state and a Cancel button."
    ).tag(config=True)
