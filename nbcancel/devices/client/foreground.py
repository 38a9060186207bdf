"""Waiting for a foreground job."""

from __future__ import annotations

import dataclasses
import queue
import signal
import threading
from typing import Any

from nbcancel.steps import Device, Job, Step

# The public functions try to make an enum of the handler, which takes longer than the rest of this.
_signals: Any = getattr(signal, "_signal", signal)


def run_and_wait(device: Device, job: Job) -> None:
    """Start a foreground job, serve what it asks, and return once it has been finished."""
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def finish(
        result: Any = None, error: BaseException | None = None, *, got_away: bool = False
    ) -> None:
        job.holder = copy.holder
        try:
            job.finish(result, error, got_away=got_away)
        finally:
            finished.put(None)

    copy = dataclasses.replace(job, finish=finish, foreground=True)
    try:
        device.start(copy)
        finished.get()
    finally:
        copy.finish = job.finish  # no cycle may keep the job's arguments alive


class CtrlCStops:
    """In a script, Ctrl-C stops the step as Stop would, and is raised once the block is over.

    Raised at once, it could tear a message in two, and so cost the worker and its values.
    """

    __slots__ = ("_is_installed", "_step", "_was_pressed")

    def __init__(self, step: Step) -> None:
        self._step = step
        self._was_pressed = False

    def __enter__(self) -> None:
        self._is_installed = (
            _signals.getsignal(_signals.SIGINT) is signal.default_int_handler
            and threading.get_ident() == threading.main_thread().ident
        )
        if self._is_installed:
            _signals.signal(_signals.SIGINT, self._on_press)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_installed and _signals.getsignal(_signals.SIGINT) == self._on_press:
            _signals.signal(_signals.SIGINT, signal.default_int_handler)
        if self._was_pressed and error is None:
            raise KeyboardInterrupt

    def _on_press(self, *_: object) -> None:
        self._was_pressed = True
        self._step.press_ctrl_c()
