"""What the panel says and asks during a reset. The extension does the resetting."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from nbcancel._util import debug, describe_error, spawn
from nbcancel.cancel import summarize
from nbcancel.steps import DeviceStatus, Step

CONFIRM = "Confirm reset"
# How long the last words before a restart wait to be painted.
_PAINT_SECONDS = 1.0


class ShownSession(Protocol):
    """What the panels need of a session."""

    def statuses(self, runtimes_here: list[str]) -> list[DeviceStatus]: ...
    def unfinished_steps(self) -> list[Step]: ...
    def latest_steps(self, most_ended: int) -> tuple[list[Step], list[Step]]: ...
    def cancel_all(self) -> None: ...


class ResetTarget(NamedTuple):
    """What the panels need of the extension."""

    session_to_show: Callable[[], ShownSession]
    live_runtimes: Callable[[], list[str]]
    wants_auto_panel: Callable[[], bool]
    #: Begins a reset of the named devices, or of all that are in use. It may block.
    reset: Callable[[tuple[str, ...], ResetDialog], None]


@dataclass(eq=False)
class Notice:
    """The message below the toolbar."""

    words: str = ""
    #: By label. Notices that share this very mapping share their widgets, so no click is lost.
    buttons: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    said_at: float = field(default_factory=time.monotonic)
    is_painted: threading.Event = field(default_factory=threading.Event)


class ResetDialog:
    """One reset, from its click to its report. Any thread may use it.

    Invariant: a question is answered at most once, and a reset is either called off or
    committed, never both. Once the dialog is over it says nothing, and its buttons do nothing.
    """

    def __init__(self, say: Callable[[Notice], None]) -> None:
        self._say = say
        self._lock = threading.RLock()
        self._question: object = None
        self._call_off_button = {"Call off reset": self.call_off}
        self._on_call_off: Callable[[], object] | None = None
        self.is_over = False
        #: What the reset has already done for good, which is told however it ends.
        self.done_so_far: list[str] = []

    @property
    def is_busy(self) -> bool:
        """Whether the reset is at work, rather than over or waiting for an answer."""
        return not self.is_over and self._question is None

    def start(self, work: Callable[[], object]) -> None:
        """Do it on a thread, as the other buttons must work meanwhile."""
        self.tell("Checking what a reset would lose…")
        spawn("reset", self.attempt, work)

    def attempt(self, work: Callable[[], object]) -> None:
        """Do it here. It has no cell, so its error goes to the panel."""
        try:
            work()
        except Exception as error:
            debug("a reset failed with %s", describe_error(error))
            self.end(summarize(error))

    def tell(self, words: str, on_call_off: Callable[[], object] | None = None) -> None:
        """Say what is going on. With ``on_call_off``, a button ends the dialog and calls that."""
        with self._lock:
            self._on_call_off = on_call_off
            self._show(Notice(words, self._call_off_button if on_call_off else {}))

    def ask(self, sentences: list[str], on_confirm: Callable[[], object]) -> None:
        with self._lock:
            self._question, self._on_call_off = (question := object()), None
            answers = {CONFIRM: on_confirm, "Do not reset": None}
            buttons = {
                label: functools.partial(self._answer, question, then)
                for label, then in answers.items()
            }
            self._show(Notice("\n".join([*self.done_so_far, *sentences]), buttons))

    def commit(self, words: str) -> bool:
        """Take the call-off button away, for a restart. False if it has been pressed."""
        with self._lock:
            if self.is_over:
                return False
            self._on_call_off = None
            self._show(notice := Notice(words))
        notice.is_painted.wait(_PAINT_SECONDS)
        return True

    def call_off(self) -> None:
        """What the button does. It does nothing unless that has been offered."""
        with self._lock:
            if self.is_over or (on_call_off := self._on_call_off) is None:
                return
            self.end("The reset was called off.")
        on_call_off()

    def end(self, words: str) -> None:
        with self._lock:
            was_over, self.is_over = self.is_over, True
            if not was_over:
                self._say(Notice("\n".join(filter(None, [words, *self.done_so_far]))))

    def drop(self) -> None:
        """End it without a word. It takes no lock, which a rollback may have left held."""
        self.is_over = True

    def _show(self, notice: Notice) -> None:
        if not self.is_over:
            self._say(notice)

    def _answer(self, question: object, then: Callable[[], object] | None) -> None:
        with self._lock:
            if self.is_over or question is not self._question:
                return
            self._question = None
            if then:
                self.start(then)
            else:
                self.end("")
