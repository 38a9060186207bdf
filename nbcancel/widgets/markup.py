"""Steps and devices as HTML. Whatever the user wrote or raised goes through ``text``."""

from __future__ import annotations

import html
import math
import re
import time
from collections.abc import Iterable, Sequence

from nbcancel._util import format_bytes, format_duration, list_names, memory, platform
from nbcancel.steps import Activity, DeviceStatus, Step

from .canvas import sendable
from .shown_steps import ShownStep
from .tables import FRAMEWORKS, ONLY_THERE

# Each state has a shape and a word, so that colour is never the only sign.
_SHAPES = {
    "pending": "○",
    "running": "●",
    "cancelling": "◐",
    "done": "✓",
    "failed": "✗",
    "cancelled": "■",
    "timed_out": "◷",
    "lost": "▲",
}
_DEVICE_LOOKS_LIKE = {
    "ready": "done",
    "busy": "running",
    "starting": "cancelling",
    "not started": "pending",
}
_LONGEST_TEXT = 400
_MOST_NAMES = 6
_PLOT_WIDTH, _PLOT_HEIGHT = 60, 14


def text(words: str, *classes: str, tag: str = "span") -> str:
    clipped = words if len(words) <= _LONGEST_TEXT else words[:_LONGEST_TEXT] + "…"
    safe, names = html.escape(sendable(clipped)), " ".join(f"nbcancel-{name}" for name in classes)
    title = f' title="{safe}"' if "clipped" in classes else ""
    return f'<{tag} class="{names}"{title}>{safe}</{tag}>'


def heading(title: str, aside: str = "") -> str:
    words = f"{text(title)} {text(aside, 'quiet')}"
    return f'<div class="nbcancel-heading" role="heading" aria-level="4">{words}</div>'


def message(words: str) -> str:
    safe = html.escape(sendable(words))
    return safe and f'<div class="nbcancel-message" role="status">{safe}</div>'


def running_step(step: Step, shown: ShownStep, activity: Activity) -> str:
    """A cancel leaves it as tall as it was, or the Force stop below it would move away."""
    details = [
        _joined([*_progress(step, shown), *_deadline(step)]) or "&nbsp;" * bool(step.deadline),
        _joined(_whereabouts(activity)),
        text(_some(activity.children), "clipped") if activity.children else "",
        *(text(_about(step, note), "note") for note in step.facts[-2:]),
    ]
    return _step_line(step, _elapsed(step)) + _details(details)


def compact_step(step: Step, shown: ShownStep, activity: Activity, counted: Step) -> str:
    """``counted`` is the step whose progress is shown."""
    where = [text(f"on {step.device}", "quiet")] if step.device != "kernel" else []
    parts = [_state(step.state), text(_elapsed(step), "time"), *where, *_memory()]
    return _joined([*parts, *_progress(counted, shown), *_deadline(step), *_whereabouts(activity)])


def ended_step(step: Step) -> str:
    causes = [_about(step, cause) for cause in (step.summary, *step.facts[-1:])]
    details = _details(text(cause, "clipped") for cause in causes if cause)
    return _step_line(step, format_duration(step.elapsed)) + details


def device(status: DeviceStatus, memory_history: Sequence[int]) -> str:
    count, used = len(status.pids), status.memory_bytes
    processes = f"process{'es' * (count > 1)} {_some([str(pid) for pid in status.pids])}"
    cells = [
        _state(_DEVICE_LOOKS_LIKE.get(status.state, "lost"), status.state),
        f"<span>{text(status.name, 'name')} {text(processes if count else '', 'quiet')}</span>",
        _plot(memory_history) if used is not None else "<span></span>",
        text("" if used is None else format_bytes(used), "time"),
    ]
    held = {FRAMEWORKS: status.runtimes, ONLY_THERE: status.residents}
    details = [text(f"{what}: {_some(names)}", "clipped") for what, names in held.items() if names]
    return f'<div class="nbcancel-line">{"".join(cells)}</div>{_details(details)}'


def _about(step: Step, words: str) -> str:
    """Its row has said which step is meant."""
    title = re.compile(re.escape(step.title), re.IGNORECASE)
    return title.sub(lambda found: "it" if found.start() else "It", words)


def _step_line(step: Step, times: str) -> str:
    name = f"<span>{text(step.label, 'id')} {text(step.name, 'name', 'clipped')}</span>"
    cells = [_state(step.state), name, text(step.device, "quiet", "clipped"), text(times, "time")]
    return f'<div class="nbcancel-line">{"".join(cells)}</div>'


def _state(state: str, words: str = "") -> str:
    shape = f'<i class="nbcancel-shape nbcancel-{state}" aria-hidden="true">{_SHAPES[state]}</i>'
    return f'<span class="nbcancel-state">{shape}{text(words or state.replace("_", " "))}</span>'


def _elapsed(step: Step) -> str:
    return _whole_seconds(step.elapsed) if step.running() else ""


def _memory() -> list[str]:
    words = memory.pressure().describe_if_near() if platform.LINUX else ""
    return [text(words, "deadline")] if words else []


def _deadline(step: Step) -> list[str]:
    if (seconds := step.seconds_to_force) is not None:
        return [text(f"forced in {max(1, math.ceil(seconds))} s", "deadline")]
    if (deadline := step.deadline) is None or step.manager.is_cancelled:
        return []
    left = _whole_seconds(math.ceil(deadline.when - time.monotonic()))
    return [text(f"deadline: {left} left", "deadline")]


def _progress(step: Step, shown: ShownStep) -> list[str]:
    if (progress := step.progress) is None:
        return []
    done, total = progress
    if not total or total < 0:
        return [text(f"{done:,.0f} done")]
    if done == total:  # that loop is over, and the step has gone on
        return []
    percent = round(max(0, min(100, 100 * done / total)))
    bar = (
        f'<span class="nbcancel-bar" role="progressbar" aria-valuenow="{percent}">'
        f'<span style="width:{percent}%"></span></span>'
    )
    to_go = None if step.manager.is_cancelled else shown.seconds_to_go(done, total)
    estimate = [] if to_go is None else [text(f"about {_roughly(to_go)} to go", "quiet")]
    return [bar, text(f"{done:,.0f} of {total:,.0f}"), *estimate]


def _whereabouts(activity: Activity) -> list[str]:
    place = activity.place
    if activity.is_stale:
        place = "in native code" + (place and f", last seen at {place}")
    parts = [text(place, "quiet")] if place else []
    if activity.source:
        parts.append(text(activity.source, "clipped", tag="code"))
    if activity.library:
        parts.append(text(f"in {activity.library}", "quiet", "clipped"))
    return parts


def _plot(history: Sequence[int]) -> str:
    """From zero, so that a small wobble looks small."""
    values = list(history) if len(history) > 1 else [*history, *history]
    peak = max(values, default=0) or 1
    points = " ".join(
        f"{_PLOT_WIDTH * index / (len(values) - 1):.0f},{_PLOT_HEIGHT * (1 - value / peak):.0f}"
        for index, value in enumerate(values)
    )
    label = f"Recent memory, at most {format_bytes(peak)}"
    return (
        f'<svg class="nbcancel-plot" role="img" viewBox="0 -1 {_PLOT_WIDTH} {_PLOT_HEIGHT + 1}" '
        f'preserveAspectRatio="none"><title>{label}</title>'
        f'<polygon points="0,{_PLOT_HEIGHT} {points} {_PLOT_WIDTH},{_PLOT_HEIGHT}"/>'
        f'<polyline points="{points}"/></svg>'
    )


def _details(lines: Iterable[str]) -> str:
    return "".join(f'<div class="nbcancel-detail">{line}</div>' for line in lines if line)


def _joined(parts: list[str]) -> str:
    return f'<div class="nbcancel-parts">{" ".join(parts)}</div>' if parts else ""


def _some(names: Sequence[str]) -> str:
    return list_names(names, _MOST_NAMES)


def _whole_seconds(seconds: float) -> str:
    return format_duration(int(seconds)) if seconds >= 1 else "0 s"


def _roughly(seconds: float) -> str:
    return format_duration(max(1, round(seconds)) if seconds < 90 else 60 * round(seconds / 60))
