"""Starts a job on a worker device. A foreground job runs on its caller's thread, to its end."""

from __future__ import annotations

import signal
from typing import Any

from nbcancel._util import on_main_thread
from nbcancel.cancel import SessionClosed
from nbcancel.steps import Job, Step

from .dispatch import Dispatch
from .mapping import MapRun
from .worker_device import WorkerDevice

# The public functions try to make an enum of the handler, which takes longer than the rest of this.
_signals: Any = getattr(signal, "_signal", signal)


def start_job(device: WorkerDevice, job: Job) -> None:
    """``Device.start``, for every worker device."""
    if device.is_closed:
        raise SessionClosed("this session has been closed; make a new one")
    if not job.foreground:
        Dispatch(device, job).start()
        return
    with CtrlCStops(job.step):
        if job.items is None:
            Dispatch(device, job).start()
        else:
            MapRun(device, job).run()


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
            _signals.getsignal(_signals.SIGINT) is signal.default_int_handler and on_main_thread()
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
