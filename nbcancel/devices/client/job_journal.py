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

from nbcancel.devices.wire.channel import Parcel, keep_from_children

#: Values of ``Record.job`` that are no trail's key.
IDLE, UNTRACED = 0, -1
MOST_BYTES = 256 << 20

_keys = itertools.count(1)


class Record(ctypes.Structure):
    """The live state of the exchange with one worker."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("number", "job", "is_torn", "is_shielded", "pid", "control_thread")
    )

    @classmethod
    def shared(cls) -> Record:
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class Journal:
    """What has become of the background jobs that were unfinished when a snapshot was taken."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        keep_from_children(self.file)
        self._lock = threading.Lock()

    def write(self, key: int, *event: Any) -> None:
        with self._lock:
            if not self.file.closed:
                try:
                    pickle.dump((key, *event), self.file, 5)
                    self.file.flush()
                except OSError:  # the disk is full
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


class Trail:
    """One background job's part in that."""

    __slots__ = ("has_reply", "journal", "key", "was_sent")

    def __init__(self) -> None:
        self.key = next(_keys)
        self.journal: Journal | None = None
        self.was_sent = self.has_reply = False

    def sending(self) -> None:
        self.was_sent = True
        self.note("sent", None)

    def replied(self, pid: int | None, reply: Parcel) -> None:
        self.has_reply = True
        if self.journal and reply.size <= MOST_BYTES:
            # Not the views themselves: CPython crashes if it collects one with its borrower.
            buffers = [pickle.PickleBuffer(view.obj) for view in reply.buffers]
            self.note("reply", (pid, bytes(reply.data), buffers))

    def note(self, kind: str, details: object) -> None:
        if journal := self.journal:
            journal.write(self.key, kind, details)
