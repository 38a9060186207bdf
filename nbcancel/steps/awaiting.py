"""``await step``."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from nbcancel.cancel import Level, context

from .step import Step


async def await_step(step: Step) -> Any:
    """As with a task, cancelling the waiter cancels the step and waits for it to stop."""
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(ended.set)

    step.add_done_callback(wake)
    owner = context.owner()
    with step.awaited_by(owner, lambda: step.stop_with(owner)):
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not (owner and step.outlasts(owner)):
                step.request_stop(Level.CANCEL, "the task that awaited it was cancelled")
                await ended.wait()
            raise
    return step.result()
