"""Plumbing that knows nothing of cancels, steps or notebooks, on the standard library alone."""

from . import clock
from .durations import Duration, format_duration, parse_duration, parse_timeout
from .formatting import format_bytes, list_names
from .log import call_and_log, debug, describe_error, report_failure, suppress_and_log
from .participation import Loss, Participant, Recovery, Stage, participants
from .patches import LikeBuiltin, Patches
from .rate_limit import RateLimit
from .stuck import StuckWatch
from .threads import ForkSafeLock, HelperThread, on_main_thread, spawn, switch_interval

__all__ = [
    "Duration", "ForkSafeLock", "HelperThread", "LikeBuiltin", "Loss", "Participant", "Patches",
    "RateLimit", "Recovery", "Stage", "StuckWatch", "call_and_log", "clock", "debug",
    "describe_error", "format_bytes", "format_duration", "list_names", "on_main_thread",
    "parse_duration", "parse_timeout", "participants", "report_failure", "spawn",
    "suppress_and_log", "switch_interval",
]  # fmt: skip
