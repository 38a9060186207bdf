"""Describes the running cell in the page that the supervisor reads when the kernel cannot speak."""

from __future__ import annotations

import math
import os
import time
from types import CodeType

from nbcancel.cancel import Expired, Level, deliveries, main_thread_deadlines
from nbcancel.steps import Step, front_end
from nbcancel.supervisor.protocol import SharedState


def begin(shared: SharedState, step: Step, snapshot: int) -> None:
    shared.cancelled_at, shared.gil_holder = math.inf, 0
    shared.is_archived = shared.is_showing_error = shared.is_packing = False
    shared.was_sent_sigint, shared.is_query, shared.pressed_at = False, step.is_query, math.inf
    shared.force_after = front_end.force_after if front_end.is_vs_code else math.inf
    locate(shared, None)
    describe(shared, step)
    shared.step_id, shared.snapshot = step.id, snapshot


def describe(shared: SharedState, step: Step) -> None:
    by_hand = step.manager.is_cancelled and not isinstance(step.manager.reason, Expired)
    shared.cancelled_at = min(shared.cancelled_at, time.monotonic()) if by_hand else math.inf
    shared.level = step.manager.level if by_hand else Level.NONE
    shared.was_advised = by_hand and bool(step.advice)
    shared.has_responded = bool(step.has_responded)
    shared.is_shielded = any(open_scope.shields for open_scope in list(deliveries.main_scopes))
    first = main_thread_deadlines.first()
    shared.deadline_reason = first.reason.encode()[: _room_for("deadline_reason")] if first else b""
    shared.force_at = first.when + first.grace_periods.grace if first else math.inf
    shared.break_shield_at = first.when + first.grace_periods.shield_limit if first else math.inf


def locate(shared: SharedState, statement: CodeType | None, in_body: bool = False) -> None:
    """A line inside the statement would have to be kept up to date, which would slow the cell."""
    lines = [line for _, _, line in statement.co_lines() if line] if statement else []
    shared.first_line, shared.last_line = min(lines, default=0), max(lines, default=0)
    shared.is_in_body = in_body
    if statement and not in_body:
        shared.filename = os.fsencode(statement.co_filename)[: _room_for("filename")]


def _room_for(field: str) -> int:
    return int(getattr(SharedState, field).size) - 1
