"""How long steps wait for a Dask worker to join, and what they say meanwhile."""

from __future__ import annotations

import time
from typing import cast

from nbcancel._util import format_duration
from nbcancel.devices.wire.protocol import StepProxy
from nbcancel.steps import Step

#: After this long a step gives up, unless the cluster is adaptive: its workers may be in a queue.
JOIN_SECONDS = 30.0


class Waits:
    """The steps of one device that have no Dask worker, and since when. For one thread."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}
        #: The id of the step that last said how long it had waited, and that time.
        self._noted = 0, 0.0

    def review(self, steps: list[Step], is_adaptive: bool) -> dict[int, str]:
        """Take the steps that wait now. Returns, by id, why some are to wait no longer."""
        now = time.monotonic()
        self._since = {step.id: self._since.get(step.id, now) for step in steps}
        waited = {key: now - since for key, since in self._since.items()}
        overdue = {key: seconds for key, seconds in waited.items() if seconds >= JOIN_SECONDS}
        if not is_adaptive:
            why = "no Dask worker has joined the cluster in"
            return {key: f"{why} {format_duration(seconds)}" for key, seconds in overdue.items()}
        if overdue:
            first = max(steps, key=lambda step: waited[step.id])
            self._note(first, waited[first.id])
        return {}

    def _note(self, step: Step, seconds: float) -> None:
        """Each time that the wait has doubled."""
        if self._noted[0] != step.id or seconds >= 2 * self._noted[1]:
            self._noted = step.id, seconds
            shown = step.caller if isinstance(step, StepProxy) else None  # a chunk's map
            cast(Step, shown or step).mention(
                f"{step.title} has waited {format_duration(seconds)} for a Dask worker. The "
                "cluster has been asked for one, so it waits until that comes or you stop it."
            )
