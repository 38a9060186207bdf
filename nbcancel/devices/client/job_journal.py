"""What a kernel leaves for its snapshot, which may have to go on with the workers in its place.

Invariant: whatever is taken from a worker, or given to one, is first noted where the snapshot can
see it: in a shared page for each worker, and in a file. So the kernel may be ended at any instant,
also while native code holds its GIL, and the snapshot knows what is certain and what is in doubt.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import pickle
import tempfile
import threading
from typing import Any

from nbcancel._util import debug
from nbcancel.devices.wire.channel import Packet, closed_in_forks

#: Values of ``ExchangeState.job`` that are no entry's key.
IDLE, UNTRACED = 0, -1
MOST_BYTES = 256 << 20


class ExchangeState(ctypes.Structure):
    """The live state of the exchange with one worker. ``shared`` makes one that forks can see."""

    _NAMES = ("number", "job", "is_in_message", "is_shielded", "pid", "control_thread")
    _fields_ = tuple((name, ctypes.c_int64) for name in _NAMES)

    @classmethod
    def shared(cls) -> ExchangeState:
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class JobJournal:
    """What has become of the background jobs that were unfinished when a snapshot was taken."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        closed_in_forks.add(self.file)
        self._lock = threading.Lock()

    def write(self, key: int, *event: Any) -> None:
        with self._lock:
            if not self.file.closed:
                try:
                    pickle.dump((key, *event), self.file, 5)
                    self.file.flush()
                except OSError:  # the disk is full
                    debug("giving up the journal: a rollback will lose the background jobs")
                    os.ftruncate(self.file.fileno(), 0)
                    with contextlib.suppress(OSError):
                        self.file.close()

    def read(self) -> dict[int, dict[str, Any]] | None:
        """By key, each kind of event with its details. None if the journal was given up."""
        if self.file.closed:
            return None
        events: dict[int, dict[str, Any]] = {}
        with open(self.file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the last may be cut
                while True:
                    key, kind, details = pickle.load(file)
                    events.setdefault(key, {})[kind] = details
        return events if 0 in events else None

    def close(self) -> None:
        with self._lock:
            self.file.close()


class JournalEntry:
    """One background job's key, and its way to the journal while there is one."""

    __slots__ = ("has_reply", "journal", "key", "was_sent")
    _keys = itertools.count(1)

    def __init__(self) -> None:
        self.key = next(self._keys)
        self.journal: JobJournal | None = None
        self.was_sent = self.has_reply = False

    def note_sending(self) -> None:
        self.was_sent = True
        self.note("sent", None)

    def replied(self, pid: int | None, reply: Packet) -> None:
        self.has_reply = True
        if self.journal and reply.size <= MOST_BYTES:
            # Not the views themselves: CPython crashes if it collects one with its borrower.
            buffers = [pickle.PickleBuffer(view.obj) for view in reply.buffers]
            self.note("reply", (pid, bytes(reply.data), buffers))

    def note(self, kind: str, details: object) -> None:
        if journal := self.journal:
            journal.write(self.key, kind, details)
