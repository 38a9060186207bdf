"""A real limit on a process's memory."""

import contextlib
import os
import re
import uuid
from pathlib import Path

import psutil
import pytest

from tests.harness.waiting import wait_until

# cgroup v1 has no memory.oom.group, so there the kernel is shown its real files and that one.
_JOIN = 'echo $$ > "$0/cgroup.procs" && exec "$@"'
_PRETEND = f"""mkdir real shown && mount --bind "$0" real && ln -s "$PWD"/real/* shown/ &&
echo 1 > shown/memory.oom.group && mount --bind shown "$0" && {_JOIN}"""


@contextlib.contextmanager
def memory_cgroup(limit):
    """The folder of a cgroup of our own, below the one that we are in."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    root, name = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    parent = Path("/sys/fs/cgroup", root, groups[root].lstrip("/"))
    group = parent / f"nbcancel-test-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(wait_until, lambda: not os.system(f"rmdir {group} 2>/dev/null"))
            (group / name).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        yield group


@contextlib.contextmanager
def memory_limit(pid, limit):
    """Put a process and its descendants in such a cgroup."""
    with memory_cgroup(limit) as group:
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with contextlib.suppress(ProcessLookupError):
                (group / "cgroup.procs").write_text(str(process.pid))
        yield


def launcher_in(group, *, kills_group=False):
    """A ``Kernel``'s launcher that starts it in the cgroup."""
    if kills_group and not (group / "memory.oom.group").exists():
        return ["unshare", "--mount", "sh", "-c", _PRETEND, str(group)]
    if kills_group:
        (group / "memory.oom.group").write_text("1")
    return ["sh", "-c", _JOIN, str(group)]


def kills_in(group):
    """How many processes the system has killed there."""
    events = next(p for n in ("events", "oom_control") if (p := group / f"memory.{n}").exists())
    return int(re.search(r"oom_kill (\d+)", events.read_text())[1])
