"""The cells that a stress run disturbs, and the variables that must come through whole."""

from dataclasses import dataclass

# `big` is large enough for a disturbance to land in its transfer.
PRELUDE = """
import asyncio, concurrent.futures, hashlib, itertools, os, queue, signal, subprocess
import threading, time
import numpy as np
import nbcancel

big = np.full(3_000_000, 0.0)
tail = big[-1000:]
rows = [{"id": n, "text": str(n)} for n in range(2000)]
same_rows = rows
saved = {"first": 0, "second": 0}

def began(marker):
    open(marker, "w").close()

def spin(marker=None):
    if marker:
        began(marker)
    while True:
        pass

def nap(marker):
    began(marker)
    time.sleep(3600)

def burn(marker):
    began(marker)
    return sum(range(10**13))

def echo(marker, array):
    began(marker)
    return array + 1

def stages(marker):
    yield
    spin(marker)

async def tick():
    while True:
        await asyncio.sleep(0.001)

def fill_memory(*_):
    parts = []
    while True:
        parts.append(np.ones(2_000_000))

signal.signal(signal.SIGUSR1, fill_memory)

@nbcancel.on_reset
def count_resets():
    yield
    with open("resets", "a") as file:
        file.write(".")

def audit():
    assert big.min() == big.max(), "big is torn"
    assert np.shares_memory(big, tail), "tail is no longer a view"
    assert same_rows is rows, "an alias has become a copy"
    assert rows == [{"id": n, "text": str(n)} for n in range(2000)], "rows have changed"
    assert globals().get("fresh", tail).min() == globals().get("fresh", tail).max(), "fresh is torn"
    return int(big[0]), saved["first"] - saved["second"], os.getpid()
"""


@dataclass(frozen=True)
class Workload:
    """``began(MARKER)`` in the code shows that it is running."""

    name: str
    code: str
    #: plain, awaiting, worker or background; or reset, for a cell that is one.
    kind: str
    #: What it takes to end it: "nothing", "cancel" or "force".
    needs: str = "cancel"
    #: Whether a reset of the devices cancels it.
    uses_worker: bool = False
    #: What it adds to ``big`` if it gets that far.
    adds: int = 0
    #: A cell to run first.
    before: str = ""
    holds_the_gil: bool = False

    @property
    def keeps_its_snapshot(self):
        """Whether it has one from its marker on, until something ends it."""
        return not (self.before or self.code.startswith("%%step") or self.needs == "nothing")


_SHIELDED = """began(MARKER)
while True:
    with nbcancel.shield():
        saved["first"] += 1
        time.sleep(0.002)
        saved["second"] = saved["first"]"""
_SWALLOWING = """began(MARKER)
while True:
    try:
        time.sleep(0.01)
    except BaseException:
        pass"""
_POOL = """began(MARKER)
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    list(pool.map(lambda _: spin(), range(3)))"""

# Each of these is run as a plain cell and under %%step.
_ANYWHERE = {
    "spin": ("spin(MARKER)", {}),
    "sleep": ("nap(MARKER)", {}),
    "add, then spin": ("big += 1\nspin(MARKER)", {"adds": 1}),
    "queue": ("began(MARKER)\nqueue.Queue().get()", {}),
    "print": ("began(MARKER)\nfor n in itertools.count():\n    print(n, flush=n % 99 == 0)", {}),
    "display": ("began(MARKER)\nwhile True:\n    display(rows[0], clear=True)", {}),
    "thread": ("began(MARKER)\nthreading.Thread(target=spin).start()\ntime.sleep(3600)", {}),
    "thread pool": (_POOL, {}),
    "subprocess": ("began(MARKER)\nsubprocess.run(['sleep', '3600'])", {}),
    "many subprocesses": ("began(MARKER)\nwhile True:\n    subprocess.run(['true'])", {}),
    "shields": (_SHIELDED, {}),
    "track": ("began(MARKER)\nfor _ in nbcancel.track(itertools.count()):\n    pass", {}),
    "inner timeouts": (
        "began(MARKER)\nwhile True:\n    try:\n        with nbcancel.timeout(0.002):\n"
        "            spin()\n    except TimeoutError:\n        pass",
        {},
    ),
    "instant": ("began(MARKER)", {"needs": "nothing"}),
    "short": ("began(MARKER)\ntime.sleep(0.02)", {"needs": "nothing"}),
    "add": ("began(MARKER)\nbig += 1", {"needs": "nothing", "adds": 1}),
    "big result": (
        "began(MARKER)\nfresh = np.full(3_000_000, len(same_rows))",
        {"needs": "nothing"},
    ),
    "swallow": (_SWALLOWING, {"needs": "force"}),
    "native": ("big += 1\nburn(MARKER)", {"needs": "force", "adds": 1, "holds_the_gil": True}),
    "native without the GIL": (
        "began(MARKER)\nhashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",
        {"needs": "force"},
    ),
}
_AWAITING = {
    "await sleep": "began(MARKER)\nawait asyncio.sleep(3600)",
    "await in a loop": "began(MARKER)\nwhile True:\n    await asyncio.sleep(0)",
    "gather": "began(MARKER)\nawait asyncio.gather(tick(), tick(), tick())",
    "task group": (
        "began(MARKER)\nasync with asyncio.TaskGroup() as group:\n"
        "    group.create_task(tick())\n    group.create_task(tick())"
    ),
    "await, then spin": "await asyncio.sleep(0.005)\nspin(MARKER)",
    "to_thread": "await asyncio.to_thread(spin, MARKER)",
}
_SESSION = "nbcancel.get_session()"
_CALLS = [
    Workload("run here", f"{_SESSION}.run(spin, MARKER)", "plain"),
    Workload(
        "many runs here", f"began(MARKER)\nwhile True:\n    {_SESSION}.run(int, '1')", "plain"
    ),
    Workload("run", f"{_SESSION}.run(spin, MARKER, device='cpu')", "worker", uses_worker=True),
    Workload("run native", f"{_SESSION}.run(burn, MARKER, device='cpu')", "worker", "force", True),
    Workload(
        "round trips",
        f"while True:\n    fresh = {_SESSION}.run(echo, MARKER, big, device='cpu')",
        "worker",
    ),
    Workload("map", f"{_SESSION}.map(nap, [MARKER] * 5)", "worker", uses_worker=True),
    Workload(
        "partial run",
        f"staged = {_SESSION}.partial_run(stages, MARKER, device='cpu')\n"
        "staged.send(None)\nstaged.send(None)",
        "worker",
    ),
    Workload(
        "resident",
        "%%step\nnumbers = (n for n in range(9))\nspin(MARKER)",
        "worker",
        uses_worker=True,
    ),
    Workload(
        "many submits",
        f"began(MARKER)\nwhile True:\n    {_SESSION}.submit(int).result()\n    {_SESSION}.devices",
        "background",
    ),
    Workload("thread's result", f"{_SESSION}.submit(spin, MARKER).result()", "background"),
    Workload("await a thread", f"await {_SESSION}.submit(spin, MARKER)", "background"),
    Workload(
        "await a worker",
        f"await {_SESSION}.submit(nap, MARKER, device='cpu')",
        "background",
        uses_worker=True,
    ),
    Workload("reset", "began(MARKER)\n%reset_devices cpu", "reset", "nothing"),
]
_IN_THE_BACKGROUND = ("spin", "add, then spin", "add", "big result", "print", "swallow", "native")


def _all():
    for name, (code, traits) in _ANYWHERE.items():
        yield Workload(name, code, "plain", **traits)
        traits = {**traits, "uses_worker": True, "holds_the_gil": False}
        yield Workload(f"{name} in a worker", f"%%step\n{code}", "worker", **traits)
        if name in _IN_THE_BACKGROUND:
            started = f"%%step --background\n{code}"
            yield Workload(f"{name} behind", "%wait", "background", before=started, **traits)
    for name, code in _AWAITING.items():
        yield Workload(name, code, "awaiting")
        yield Workload(f"{name} in a worker", f"%%step\n{code}", "worker", uses_worker=True)
    yield from _CALLS


WORKLOADS = list(_all())
