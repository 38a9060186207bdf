"""What the hooks cost, and how soon one Stop quiets the CPU.

Run ``python -m tests.benchmarks.overheads``. A stock kernel and one with the extension take turns,
and each figure is the median ratio of neighbouring turns, so that drift affects both alike.
"""

import contextlib
import statistics
import struct
import tempfile
import time
from pathlib import Path

import psutil

from tests.harness.kernel import Kernel

TURNS = 21

SETUP = """
import asyncio, multiprocessing, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

def nothing(): pass
async def nothing_async(): pass

def threads(n):
    for _ in range(n):
        thread = threading.Thread(target=nothing)
        thread.start()
        thread.join()

async def tasks(n):
    for _ in range(n):
        await asyncio.create_task(nothing_async())

async def gathered_tasks(n):
    await asyncio.gather(*[nothing_async() for _ in range(n)])

def subprocesses(n):
    for _ in range(n):
        subprocess.run(["true"])

def one_by_one(pool, n):
    for _ in range(n):
        pool.submit(nothing).result()

def batch(pool, n):
    for future in [pool.submit(nothing) for _ in range(n)]:
        future.result()

# Busy work keeps the time in a file, so its last moment can be read from outside.
SPIN = '''
import mmap, time
with open("beat", "r+b") as file:
    beat = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")
def spin(_=None):
    while True:
        sum(range(1000))
        beat[0] = time.monotonic()
'''
exec(SPIN)

async def spin_async():
    while True:
        sum(range(20000))
        beat[0] = time.monotonic()
        await asyncio.sleep(0)

fork = multiprocessing.get_context("fork")
process_pool, thread_pool = ProcessPoolExecutor(2, fork), ThreadPoolExecutor(2)
"""

COSTS = {
    "thread": ("threads(n)", 500),
    "asyncio task, awaited": ("await tasks(n)", 1000),
    "asyncio task, gathered": ("await gathered_tasks(n)", 2000),
    "subprocess": ("subprocesses(n)", 60),
    "thread pool task, awaited": ("one_by_one(thread_pool, n)", 1500),
    "thread pool task, batch": ("batch(thread_pool, n)", 2000),
    "process pool task, awaited": ("one_by_one(process_pool, n)", 200),
    "process pool task, batch": ("batch(process_pool, n)", 400),
}

STUCK = {
    "loop": "spin()",
    "thread": "thread = threading.Thread(target=spin); thread.start(); thread.join()",
    "thread pool": "list(thread_pool.map(spin, range(20)))",
    "asyncio tasks": "await asyncio.wait([asyncio.create_task(spin_async()) for _ in range(3)])",
    "subprocess": "subprocess.run([sys.executable, '-c', SPIN + 'spin()'], start_new_session=True)",
    "process pool": "list(process_pool.map(spin, range(20)))",
}


def seconds_each(kernel, code, count):
    timed = f"n = {count}; began = time.perf_counter()\n{code}\nprint(time.perf_counter() - began)"
    return float(kernel.run(timed).stdout) / count


def costs(stock, ours):
    print(f"{'':28}{'stock us':>10}{'nbcancel us':>13}{'added':>8}")
    for name, (code, count) in COSTS.items():
        turns = []
        for turn in range(TURNS):
            order = (stock, ours) if turn % 2 else (ours, stock)
            took = {kernel: seconds_each(kernel, code, count) for kernel in order}
            turns.append((took[stock], took[ours]))
        theirs, mine = (statistics.median(column) * 1e6 for column in zip(*turns, strict=True))
        added = statistics.median(b / a for a, b in turns) - 1
        print(f"{name:28}{theirs:10.1f}{mine:13.1f}{added:8.1%}", flush=True)


def cpu_seconds(kernel):
    root, total = psutil.Process(kernel.pid), 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def last_beat(kernel):
    return struct.unpack("d", (kernel.folder / "beat").read_bytes())[0]


def stop_once(kernel, code):
    """Milliseconds from Stop to the busy work's last moment, and to the cell's reply."""
    started = time.monotonic()
    cell = kernel.start(code, stop_on_error=False)
    kernel.wait_until(lambda: last_beat(kernel) > started + 0.3, "the work to be busy")
    pressed = time.monotonic()
    kernel.stop()
    assert cell.wait().ename in ("Cancelled", "KeyboardInterrupt"), cell.traceback
    replied, before = time.monotonic(), cpu_seconds(kernel)
    time.sleep(0.25)
    assert cpu_seconds(kernel) - before < 0.1, f"still busy after {code}"
    return max(0, last_beat(kernel) - pressed) * 1e3, (replied - pressed) * 1e3


def stops(stock, ours):
    def show(name, runs):
        work, reply = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"{name:28}{work:10.1f}{reply:13.0f}", flush=True)

    print(f"\n{'Median ms from one Stop to':28}{'work gone':>10}{'reply':>13}")
    everything = []
    for name, code in STUCK.items():
        runs = [stop_once(ours, code) for _ in range(7)]
        everything += runs
        show(name, runs)
    show("all of these", everything)
    show("loop, on a stock kernel", [stop_once(stock, STUCK["loop"]) for _ in range(7)])


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(folder, load=False) as stock,
        Kernel(folder) as ours,
    ):
        Path(folder, "beat").write_bytes(bytes(8))
        ours.run("%config NbCancel.snapshot = 'off'")  # whose cost is measured elsewhere
        stock.run(SETUP)
        ours.run(SETUP)
        costs(stock, ours)
        stops(stock, ours)


if __name__ == "__main__":
    main()
