"""The one rate limiter."""

from __future__ import annotations

import math
import time
from collections.abc import Callable


class RateLimit:
    """A token bucket that may go into debt: wait for ``delay``, then ``charge`` any amount.

    It never waits itself, and has no lock: a race only blurs the count.
    """

    def __init__(
        self, per_second: float, burst: float = 0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._per_second, self._burst, self._clock = per_second, burst, clock
        self._paid_until = -math.inf

    @property
    def delay(self) -> float:
        """The seconds until the debt is paid, or 0."""
        return max(0.0, self._paid_until - self._clock())

    def charge(self, amount: float) -> None:
        rested = self._clock() - self._burst / self._per_second
        self._paid_until = max(self._paid_until, rested) + amount / self._per_second

    def reset(self, allowance: float = math.inf) -> None:
        """Forget the debt, and start again from ``allowance``, or at most the burst."""
        self._paid_until = self._clock() - allowance / self._per_second
