"""What a kernel holds of the things that could leak."""

import ast
import collections
import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

MIB = 2**20

# ipykernel keeps a socket for each thread that has printed, and looks every 10 s for ended ones.
# Older ones leave that to the collector.
_TIDY = """
import ctypes, gc
if hasattr(get_ipython().kernel.iopub_thread, '_event_pipe_gc'):
    await get_ipython().kernel.iopub_thread._event_pipe_gc()
gc.collect()
ctypes.CDLL(None).malloc_trim(0)
"""
_THREADS_SOCKETS = """[s.FD for s in __import__('nbcancel.kernel.versions', fromlist='*')
    .event_pipes(get_ipython().kernel.iopub_thread)]"""


class Vitals(NamedTuple):
    processes: int
    threads: int
    #: Without the one socket of each living thread that has printed, as threads are counted.
    descriptors: int
    shared_maps: int
    resident_mib: float

    def beyond(self, allowed):
        """The names of those that are higher than ``allowed``."""
        pairs = zip(self._fields, self, allowed, strict=True)
        return [name for name, mine, most in pairs if mine > most]


def asking(expression):
    """Options that put a value in a cell's reply, where no stray output can get mixed into it."""
    return {"user_expressions": {"value": f"repr(({expression}))"}}


def value_of(cell):
    answer = cell.replies[0]["user_expressions"]["value"]
    assert answer["status"] == "ok", f"{answer['ename']}: {answer['evalue']}"
    return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))


def resident_bytes(pid):
    """Without the pages of libraries, which come and go with each fork."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


def all_processes(kernel):
    """Zombies and orphans included."""
    return {*kernel.processes(), *kernel.tagged_processes()}


def measure(kernel):
    # A silent cell takes no snapshot.
    question = asking(f"__import__('os').getpid(), {_THREADS_SOCKETS}")
    pid, threads_sockets = value_of(kernel.run(_TIDY, silent=True, **question))
    maps = Path(f"/proc/{pid}/maps").read_text()
    return Vitals(
        len(all_processes(kernel)),
        psutil.Process(pid).num_threads(),
        len(set(map(int, os.listdir(f"/proc/{pid}/fd"))) - set(threads_sockets)),
        len(re.findall(r"^\S+ rw.s ", maps, re.M)),
        round(resident_bytes(pid) / MIB, 1),
    )


def describe(kernel):
    """What is there, for the message of a check that has failed."""
    pid, threads = kernel.value(
        "__import__('os').getpid(), [t.name for t in __import__('threading').enumerate()]"
    )
    processes, targets = [], collections.Counter()
    for process in all_processes(kernel):
        with contextlib.suppress(psutil.Error):
            processes.append((process.pid, process.ppid(), process.status(), process.name()))
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            targets[re.sub(r":\[\d+\]", "", str(link.readlink()))] += 1
    return f"processes: {sorted(processes)}\nthreads: {threads}\ndescriptors: {dict(targets)}"
