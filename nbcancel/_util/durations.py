"""Durations as people type and read them."""

from __future__ import annotations

import datetime
import math
import numbers
import re

Duration = float | str | datetime.timedelta

_UNIT_NAMES = {
    0.001: "ms msec msecs millisecond milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "m min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86400.0: "d day days",
}
_UNITS = {name: seconds for seconds, names in _UNIT_NAMES.items() for name in names.split()}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_PART = rf"({_NUMBER})\s*([a-z]+)\s*"
_EXAMPLES = "write seconds or a time such as 30, 1.5s, 500ms, 2m or 1h30m"


def parse_duration(duration: Duration) -> float:
    """Seconds, from a number, a ``timedelta`` or text such as ``"1h30m"``."""
    if isinstance(duration, datetime.timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str):
        seconds = _parse_text(duration)
    elif isinstance(duration, numbers.Real) and not isinstance(duration, bool):
        seconds = float(duration)
    else:
        raise TypeError(f"{duration!r} is not a duration: {_EXAMPLES}")
    if math.isnan(seconds):
        raise ValueError(f"cannot read the duration {duration!r}: {_EXAMPLES}")
    if seconds < 0:
        raise ValueError(f"a duration cannot be negative, but got {duration!r}")
    return seconds


def parse_timeout(timeout: Duration | None) -> float | None:
    """Seconds, or None for never, which 0 and infinity also mean."""
    if timeout is None:
        return None
    seconds = parse_duration(timeout)
    return seconds if 0 < seconds < math.inf else None


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 60, "h"), (minutes % 60, "min"), (rest, "s"))
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def _parse_text(text: str) -> float:
    text = text.strip().lower()
    sign = -1 if text.startswith("-") else 1
    text = text.removeprefix("-")
    if re.fullmatch(_NUMBER, text):
        return sign * float(text)
    if not re.fullmatch(f"(?:{_PART})+", text):
        return math.nan
    parts = re.findall(_PART, text)
    return sign * sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in parts)
