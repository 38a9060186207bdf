"""What a step tells the user: notes, which stay, and advice, which goes with its cause."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterator

from nbcancel import cancel
from nbcancel._util import clock
from nbcancel.cancel import CancellationManager, presses

from .front_end import front_end
from .naming import StepNames
from .outlet import Outlet, Stream
from .report import Report


class _Advice(str):
    """A note that held only while its step was being stopped."""


class StepMessages(StepNames):
    """That part of a step. Any thread may use it."""

    manager: CancellationManager
    notes: list[str]
    force_advice: Callable[[], str]
    is_background = False
    #: How many steps it is waiting for. Those give their own advice after a Stop.
    callees = 0
    #: The step that waits for it, whose cell gets its notes after a Stop.
    waiter: StepMessages | None = None
    #: What the user is advised to do about it just now.
    advice = ""
    #: Where its output goes.
    outlet = Outlet()

    _guard: threading.RLock
    _outcome: str | None
    _skips_advice = _is_overdue = False
    _forecast = ""
    _advised_in: Outlet | None = None

    @property
    @abc.abstractmethod
    def is_shielded(self) -> bool: ...

    @property
    @abc.abstractmethod
    def seconds_to_force(self) -> float | None: ...

    @abc.abstractmethod
    def lineage(self) -> Iterator[StepMessages]: ...

    @abc.abstractmethod
    def notify(self) -> None: ...

    @property
    def facts(self) -> list[str]:
        """Its notes, without the advice."""
        return [note for note in self.notes if not isinstance(note, _Advice)]

    def note(self, text: str, stream: Stream = "stderr") -> None:
        """Tell the user something, in its cell and in the panel. Good news goes to stdout."""
        self.notes.append(text)
        self._tell(f"nbcancel: {text}\n", stream)
        self.notify()

    def report(self, report: Report) -> None:
        """As ``note``, with each part in its own colour."""
        self.notes.append(str(report))
        if not self.is_query:
            report.show(self._outlet_now(), "nbcancel: ")
        self.notify()

    def mention(self, text: str) -> None:
        """As ``note``, for harmless news while the work goes on. A query is told none."""
        if not self.is_query:
            self.notes.append(text)
            self.outlet.mention(f"nbcancel: {text}")
            self.notify()

    def skip_advice(self) -> None:
        """Do not tell the user, after a cancel, what a second Stop would do."""
        self._skips_advice = True
        self._advise()

    def set_forecast(self, text: str) -> None:
        """Add to the advice what a force would lose."""
        self._forecast = text
        self._advise_anew()

    def _tell(self, text: str, stream: Stream = "stderr") -> None:
        if not self.is_query:  # whose notes wait for the user's next cell
            self._outlet_now().say(text, stream)

    def _outlet_now(self) -> Outlet:
        return ((self.manager.is_cancelled and self.waiter) or self).outlet

    def _begin_advising(self) -> None:
        self._is_overdue = True
        self._advise()

    def _advise_anew(self) -> None:
        if self._is_overdue:
            clock.call_later(0, self._advise)

    def _advise(self) -> None:
        """Show the advice that applies now, in place of the last."""
        if not self._is_overdue:
            return
        with self._guard:
            if (text := self._advice_now()) == self.advice:
                return
            before, self._advised_in, self.advice = self._advised_in, self._outlet_now(), text
            if before not in (None, self._advised_in):
                before.advise(self.id, "")
            if text and text not in self.notes:
                self.notes.append(_Advice(text))
            self._advised_in.advise(self.id, text)
        self.notify()

    def _advice_now(self) -> str:
        if self._outcome or self.callees or self._skips_advice or self.is_query:
            return ""
        words = ""
        if self.is_shielded or not self.manager.is_forced:
            way, cost = self._way_to_force(), self.force_advice()
            words = presses.advice(self.title, way, cost, is_shielded=self.is_shielded)
        if front_end.is_vs_code:
            is_coming = self.seconds_to_force is not None
            words = presses.advice_for_vs_code(words, will_be_forced=is_coming)
        return "\n".join(filter(None, [words, self._forecast * (not self.manager.is_forced)]))

    def _way_to_force(self) -> str:
        """Stop reaches only the main thread's cell, and what that waits for."""
        *_, first = self.lineage()
        if (waiter := first.waiter) and waiter.manager.is_cancelled:
            return waiter._way_to_force()
        if not self.outlet.has_buttons:
            return "call its cancel(force=True)" if first.is_background else "press Ctrl-C again"
        stoppable: object = cancel.deliveries.stoppable_step
        if first is not stoppable:
            return f"run %cancel {first.magic_id} --force, or press Force stop in %steps,"
        return presses.BUTTON if front_end.is_vs_code else presses.AGAIN
