"""Keeps the helper processes going with which ``multiprocessing`` and loky track shared memory."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sys

from nbcancel._util import Participant, Recovery, Stage

_TRACKERS = (
    "multiprocessing.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
    "loky.backend.resource_tracker",
)


class ResourceTrackers(Participant):
    """Lets another process go on with this one's shared memory and Manager proxies."""

    stage = Stage.INTERPRETER

    def before_snapshot(self) -> set[int]:
        """Closing the last of these would make a tracker unlink shared memory that is in use."""
        return set(filter(None, map(_tracker_descriptor, _TRACKERS)))

    def before_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            tracker, process = _tracker_descriptor(_TRACKERS[0]), multiprocessing.current_process()
            recovery.carried["tracker"] = tracker, bytes(process.authkey)
            recovery.descriptors.update([tracker] if tracker else [])

    def after_recovery(self, recovery: Recovery) -> None:
        tracker, multiprocessing.current_process().authkey = recovery.carried["tracker"]
        if tracker:
            os.set_inheritable(tracker, False)
            importlib.import_module(_TRACKERS[0])._resource_tracker._fd = tracker


def _tracker_descriptor(module: str) -> int | None:
    return getattr(getattr(sys.modules.get(module), "_resource_tracker", None), "_fd", None)
