"""In a worker: how nbcancel's own jobs talk to whoever started them, through ``on_message``."""

from __future__ import annotations

import threading
from typing import Any

from nbcancel.devices.wire.channel import Channel
from nbcancel.devices.wire.protocol import ASK

#: Held for each question and its answer, and to end a job.
turn = threading.RLock()
#: Set while a job runs.
channel: Channel | None = None


def ask(message: object) -> Any:
    """Return what ``on_message`` returns, or raise what it raises. Any thread may ask."""
    with turn:
        if channel is None:
            raise RuntimeError("the step has ended, so its caller cannot be asked")
        channel.send(message, ASK)
        failed, answer = channel.receive()
    if failed:
        raise answer
    return answer


def tell(message: object) -> None:
    """Pass a message on, in order with the output. Between jobs there is nobody to tell."""
    with turn:
        if channel is not None:
            ask(message)  # waiting keeps later output behind it, and the caller's memory bounded
