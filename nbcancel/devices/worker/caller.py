"""In a worker: how nbcancel's own jobs talk to whoever started them, through ``on_message``."""

from __future__ import annotations

import threading
from typing import Any

from nbcancel.devices.wire.channel import Channel
from nbcancel.devices.wire.protocol import ASK


class Caller:
    """The process that started the running job. Any thread may talk to it."""

    def __init__(self) -> None:
        #: Held for each question and its answer, and to end a job.
        self.lock = threading.RLock()
        #: Set while a job runs.
        self.channel: Channel | None = None

    def ask(self, message: object) -> Any:
        """Return what ``on_message`` returns, or raise what it raises."""
        with self.lock:
            if self.channel is None:
                raise RuntimeError("the step has ended, so its caller cannot be asked")
            self.channel.send(message, ASK)
            failed, answer = self.channel.receive()
        if failed:
            raise answer
        return answer

    def tell(self, message: object) -> None:
        """Pass a message on, in order with the output. Between jobs there is nobody to tell."""
        with self.lock:
            if self.channel is not None:
                self.ask(message)  # waiting keeps later output behind it, and memory bounded


caller = Caller()
