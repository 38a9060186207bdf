"""A real limit on a process's memory."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.harness.waiting import wait_until


@contextlib.contextmanager
def memory_limit(pid, limit):
    """A cgroup of our own, below the one that we are in."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    root, name = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    parent = Path("/sys/fs/cgroup", root, groups[root].lstrip("/"))
    group = parent / f"nbcancel-test-{pid}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(wait_until, lambda: not os.system(f"rmdir {group} 2>/dev/null"))
            (group / name).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        (group / "cgroup.procs").write_text(str(pid))
        yield
