"""What the panel's reset buttons do: say what would be lost, reset, and say what was freed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nbcancel._util import debug, describe_error, list_names, spawn
from nbcancel.cancel import summarize
from nbcancel.kernel.buttons.clicks import ClickRouter
from nbcancel.steps import DeviceStatus, Outlet, Step, Stream, current_step


class ShownSession(Protocol):
    """What the panels need of a session."""

    def statuses(self, runtimes_here: list[str]) -> list[DeviceStatus]: ...
    def unfinished_steps(self) -> list[Step]: ...
    def latest_steps(self, most_ended: int) -> tuple[list[Step], list[Step]]: ...
    def cancel_all(self) -> None: ...
    def run(self, fn: Callable[[], Any], /, *, timeout: float) -> Any: ...
    def reset_losses(self, *names: str) -> list[str]: ...
    def reset_devices(self, *names: str) -> object: ...
    def worker_devices(self, names: tuple[str, ...]) -> list[Any]: ...


class ResetTarget(NamedTuple):
    """What the panels need of the extension."""

    session_to_show: Callable[[], ShownSession]
    live_runtimes: Callable[[], list[str]]
    wants_auto_panel: Callable[[], bool]
    can_reset_deeply: Callable[[], bool]
    #: ``(accepted, ask)``: go ahead if that loses no more than was accepted, and otherwise ask.
    reset_deeply: Callable[[str, Callable[[str], None]], None]


class Notice(NamedTuple):
    """The message below the toolbar."""

    words: str = ""
    #: What "Confirm reset" does, while the words are a question.
    confirm: Callable[[], object] | None = None


@dataclass(eq=False)
class Resets:
    """The actions of those buttons."""

    _target: ResetTarget
    _router: ClickRouter
    _say: Callable[[Notice], None]
    is_busy: bool = False

    def act(self, action: Callable[..., object], *args: object) -> None:
        """Run a click's action. It has no cell, so its error goes to the panel."""
        try:
            action(*args)
        except Exception as error:
            debug("a button failed with %s", describe_error(error))
            self._say(Notice(summarize(error)))

    def ask(self, names: tuple[str, ...] = (), accepted: frozenset[str] = frozenset()) -> None:
        """Reset, but first ask if that would lose more than the user has ``accepted``."""
        session = self._target.session_to_show()
        values = session.reset_losses(*names)
        at_work = {step for device in session.worker_devices(names) for step in device.steps()}
        steps = [s.title for s in session.unfinished_steps() if s.is_background and s in at_work]
        if not accepted.issuperset(values + steps):
            costs = {"lose": values, "cancel": steps}
            words = [f"would {verb}: {list_names(what)}." for verb, what in costs.items() if what]
            confirm = functools.partial(self.ask, names, frozenset(values + steps))
            self._say(Notice(f"A reset {' It '.join(words)}", confirm))
        elif self.is_busy:
            self._say(Notice("Another reset is still under way."))
        else:
            self.is_busy = True
            self._say(Notice("Resetting…"))
            spawn("reset", self.act, self._reset, names)  # other buttons must work meanwhile

    def ask_deeply(self, accepted: str = "") -> None:
        def ask(losses: str) -> None:
            confirm = functools.partial(self.ask_deeply, losses)
            self._say(Notice(f"A deep reset cannot keep: {losses}.", confirm))

        self._say(Notice("Moving the variables, once no cell is running…"))
        self._router.on_main_thread(self.act, self._target.reset_deeply, accepted, ask)

    def _reset(self, names: tuple[str, ...]) -> None:
        session, transcript = self._target.session_to_show(), _Transcript()

        def reset_devices() -> Any:
            current_step().outlet = transcript  # type: ignore[union-attr]
            return session.reset_devices(*names)

        try:
            report = session.run(reset_devices, timeout=0)
        finally:
            self.is_busy = False
        self._say(Notice(f"{transcript.text}{report}"))


class _Transcript(Outlet):
    """What a reset prints."""

    text = ""

    def write(self, stream: Stream, text: str) -> None:
        self.text += text
