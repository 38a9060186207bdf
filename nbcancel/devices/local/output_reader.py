"""In the caller: reads a worker's stdout and stderr.

A worker that prints without end is slowed down by its full pipe, so that the kernel's memory does
not fill and its Stop is not queued behind its output.
"""

from __future__ import annotations

import codecs
import io
import os
import select
import sys
import threading
import time

from nbcancel._util import call_and_log, platform
from nbcancel.devices.wire.channel import keep_from_children
from nbcancel.steps import Outlet, Stream

_BURST_BYTES = 8 << 20
_BYTES_PER_SECOND = 2 << 20
_BATCH_SECONDS = 0.005

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _unread(pipe: io.FileIO) -> int:
        return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe.fileno()))[0]

else:
    import fcntl
    import termios

    def _unread(pipe: io.FileIO) -> int:
        return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, b"\0\0\0\0"), sys.byteorder)


class Output:
    def __init__(self) -> None:
        #: Between jobs it stays the last one's, for the threads that the job left running.
        self.outlet = Outlet()
        #: When the next batch is due.
        self.resume_at = 0.0
        self.pipes: list[io.FileIO] = []
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._lock = threading.RLock()
        self._paid_until = 0.0
        self._poll = select.poll() if platform.LINUX else None

    def open_pipe(self) -> int:
        """Call it for stdout and then for stderr. Returns the end to write to."""
        ours, theirs = os.pipe()
        self.pipes.append(io.FileIO(ours))
        keep_from_children(self.pipes[-1])
        if self._poll:
            self._poll.register(ours, select.POLLIN)
        return theirs

    def drain(self) -> bool:
        """Pass on all that has been written so far, if anything. Any thread may call this."""
        total = 0
        with self._lock:
            if self._poll and not self._poll.poll(0):
                return False
            for index, pipe in enumerate(self.pipes):
                try:
                    size = _unread(pipe)
                except OSError:
                    continue
                if size:
                    total += size
                    stream: Stream = "stderr" if index else "stdout"
                    text = self._decoders[index].decode(pipe.read(size))
                    call_and_log(self.outlet.write, stream, text)
            if total:
                now = time.monotonic()
                burst = _BURST_BYTES / _BYTES_PER_SECOND
                self._paid_until = max(self._paid_until, now - burst) + total / _BYTES_PER_SECOND
                self.resume_at = max(self._paid_until, now + _BATCH_SECONDS * (total < 1 << 15))
        return total > 0

    def take_over(self) -> None:
        self._lock, self._poll = threading.RLock(), None  # either may have been in use

    def close(self) -> None:
        with self._lock:
            self.drain()
            pipes, self.pipes, self._poll = self.pipes, [], None
            for pipe in pipes:
                pipe.close()
