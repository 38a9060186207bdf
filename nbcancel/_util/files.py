"""Nameless files, which only this user can reach and which leave nothing behind."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from pathlib import Path
from typing import IO


def file_in_memory() -> IO[bytes]:
    """A nameless file. It is on disk where ``memfd_create`` is refused or missing, as in conda."""
    with contextlib.suppress(AttributeError, OSError):
        return open(os.memfd_create("nbcancel"), "w+b")
    return tempfile.TemporaryFile()


def file_on_disk() -> IO[bytes]:
    """A nameless file. Many systems keep /tmp in memory, where it could get the kernel killed."""
    try:
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    except OSError:
        return tempfile.TemporaryFile()
    in_memory = {words[2] for words in mounts if words[words.index("-") + 1] in ("tmpfs", "ramfs")}
    for folder in (tempfile.gettempdir(), "/var/tmp", os.curdir):
        with contextlib.suppress(OSError):
            device = os.stat(folder).st_dev
            if f"{os.major(device)}:{os.minor(device)}" not in in_memory:
                return tempfile.TemporaryFile(dir=folder)
    raise OSError(errno.ENOMEM, "memory is short, and no folder on a disk can be written to")
