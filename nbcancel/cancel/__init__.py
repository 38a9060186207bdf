"""Cancellation: managers, the scopes that deliver their cancels, and the work that they own."""

from . import context, deadline, hooks, scope
from .blocks import shield, timeout
from .checkpoints import Queue, as_count, checkpoint, deliver_to, track
from .children import child_work, owned, reaper
from .children.child_work import ChildWork, Exemption, current, exemption, known, unowned
from .children.members import Member, OnCancel, Round
from .children.owned import run_owned
from .deadline import Deadline, Expired, GracePeriods
from .delivery import alarm, frames, interrupts, tasks
from .delivery.frames import (
    call_interruptibly,
    is_boundary,
    is_library_file,
    is_ours,
    is_transparent,
    outwards,
    transparent,
    without_our_frames,
)
from .delivery.interrupts import top_frames
from .delivery.tasks import is_task_cancellation, suspended_frames
from .errors import Cancelled, DeadlineExceeded, DeviceLost, SessionClosed, StepCancelled, summarize
from .manager import CancellationManager, Level, describe_reason, join
from .presses import PRESS_SECONDS, Presses
from .scope import Scope, cancellation, scope_here

__all__ = [
    "PRESS_SECONDS", "CancellationManager", "Cancelled", "ChildWork", "Deadline",
    "DeadlineExceeded", "DeviceLost", "Exemption", "Expired", "GracePeriods", "Level", "Member",
    "OnCancel", "Presses", "Queue", "Round", "Scope", "SessionClosed", "StepCancelled", "alarm",
    "as_count", "call_interruptibly", "cancellation", "checkpoint", "child_work", "context",
    "current", "deadline", "deliver_to", "describe_reason", "exemption", "frames", "hooks",
    "interrupts", "is_boundary", "is_library_file", "is_ours", "is_task_cancellation",
    "is_transparent", "join", "known", "outwards", "owned", "reaper", "run_owned", "scope",
    "scope_here", "shield", "summarize", "suspended_frames", "tasks", "timeout", "top_frames",
    "track", "transparent", "unowned", "without_our_frames",
]  # fmt: skip
