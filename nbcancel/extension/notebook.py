"""What the magics and the panel act on: the settings, the session and the cells."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets import Bool, Enum, TraitError, TraitType
from traitlets.config import Configurable

from nbcancel._util import Participant, Recovery, Stage, parse_duration, parse_timeout
from nbcancel.devices.session import Session
from nbcancel.kernel import hidden_references
from nbcancel.kernel.cells import CellSteps
from nbcancel.kernel.stops import StopListener
from nbcancel.steps import Step

if TYPE_CHECKING:  # neither is imported in a terminal
    from nbcancel.recovery.coordinator import Coordinator
    from nbcancel.widgets.views import Views


class _Duration(TraitType):  # type: ignore[type-arg]  # it is not generic in traitlets 5.7
    info_text = "seconds, or text such as '500ms' or '2m'"

    def validate(self, owner: Any, value: Any) -> Any:
        try:
            parse_duration(value)
        except (TypeError, ValueError) as error:
            raise TraitError(f"NbCancel.{self.name}: {error}") from None
        return value


class NbCancel(Configurable, Participant):
    """The extension's settings."""

    stage = Stage.PLUMBING

    timeout = _Duration(
        0, allow_none=True, help="The deadline of every cell and background call; 0 means never."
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
        help="Whether to back up the kernel before each plain cell, so it can always be forced.",
    ).tag(config=True)
    auto_panel = Bool(
        True, help="Whether a cell that has run for a second shows its state and a Cancel button."
    ).tag(config=True)

    def before_recovery(self, recovery: Recovery) -> None:
        recovery.carried["settings"] = self.trait_values(config=True)

    def after_recovery(self, recovery: Recovery) -> None:
        for name, value in recovery.carried.get("settings", {}).items():
            setattr(self, name, value)


class Notebook:
    """The state of one loading of the extension."""

    def __init__(self, shell: InteractiveShell, stops: StopListener) -> None:
        self.shell = shell
        self.settings = NbCancel(parent=shell)
        self.settings.observe(lambda change: self._apply_settings())
        self.cells = CellSteps(shell, self.session, stops)
        self.views: Views | None = None
        self.coordinator: Coordinator | None = None
        self.why_no_recovery = "terminal IPython"
        self._session: Session | None = None

    def session(self) -> Session:
        """The notebook's session. Cells must run, so one that the user closed is replaced."""
        if self._session is None or self._session.closed:
            self._session = Session()
            self._session.add_listener(self._on_change)
            self._session.on_reset.append(lambda: hidden_references.release(self.shell))
            self._apply_settings()
        return self._session

    def latest_session(self) -> Session:
        """The same, but a closed one is not replaced."""
        return self._session or self.session()

    def cell_step(self, magic: str) -> Step:
        if (step := self.cells.current_step) is None:
            raise UsageError(f"{magic} must be in a cell of its own, after %load_ext nbcancel")
        return step

    def _apply_settings(self) -> None:
        if session := self._session:
            session.default_timeout = parse_timeout(self.settings.timeout)
            session.grace_periods.grace = parse_duration(self.settings.grace)
            session.grace_periods.shield_limit = parse_duration(self.settings.shield_limit)

    def _on_change(self) -> None:
        if self.coordinator:
            self.coordinator.refresh()
        if self.views:
            self.views.refresh()
