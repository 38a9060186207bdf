"""Recoveries, and what the supervisor costs, beside a stock kernel.

python -m tests.benchmarks.supervisor [PART ...]
"""

import contextlib
import statistics
import sys
import time

import psutil

from tests.benchmarks.stopping import TWO_GB, kernel_of, report, time_cell, time_stop
from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, SEGFAULTS

# No Python runs between the marker and the second lock, or the first Stop could land there.
DEADLOCK = """import ctypes, functools, operator
held = ctypes.PyDLL(None); mutex = ctypes.create_string_buffer(64)
lock = functools.partial(held.pthread_mutex_lock, mutex)
list(map(operator.call, [lock, functools.partial(held.mkfifo, b'began', 0o600), lock]))"""
IMAGES = """import base64, os
image = {'image/png': base64.b64encode(os.urandom(750_000)).decode()}"""


def time_crash(kernel):
    cell = kernel.start(f"import time; open('at', 'w').write(str(time.time()))\n{SEGFAULTS}")
    kernel.wait_until(lambda: cell.replies)
    seconds = time.time() - float((kernel.folder / "at").read_text())
    assert cell.wait().ename == "KernelCrashed"
    return seconds


def time_deadlock(kernel):
    (marker := kernel.folder / "began").unlink(missing_ok=True)
    cell = kernel.start(DEADLOCK, stop_on_error=False)
    kernel.wait_until(marker.exists)
    kernel.stop()
    kernel.listen_for(0.55)
    began = time.perf_counter()
    kernel.stop()
    kernel.wait_until(lambda: cell.replies)
    seconds = time.perf_counter() - began
    assert "as they were before it" in cell.wait().stdout
    return seconds


def recoveries():
    with kernel_of("auto") as kernel:
        kernel.run(TWO_GB)
        report("crash to reply, 2 GB", [time_crash(kernel) for _ in range(9)])
        for name, code in (("held", HOLDS_THE_GIL), ("free", FREES_THE_GIL)):
            forces = [time_stop(kernel, code, 2) for _ in range(9)]
            report(f"second Stop to reply, rollback with 2 GB, GIL {name}", forces)
        report("second Stop to reply, deadlock", [time_deadlock(kernel) for _ in range(5)])
    with kernel_of("no snapshot") as kernel:
        kernel.run("import numpy as np; small = np.ones(1000)")
        forces = [time_stop(kernel, FREES_THE_GIL, 2) for _ in range(5)]
        report("second Stop to reply, restart", forces)


def loading():
    seconds = []
    for _ in range(9):
        with kernel_of("stock") as kernel:
            seconds.append(time_cell(kernel, "%load_ext nbcancel"))
    report("%load_ext nbcancel", seconds)


def relay():
    """After unloading, the supervisor is the only difference from a stock kernel."""
    with contextlib.ExitStack() as stack:
        kinds = ("stock", "unloaded", "no snapshot")
        kernels = [stack.enter_context(kernel_of(kind)) for kind in kinds]
        kernels[1].run("%unload_ext nbcancel")
        shows = "for _ in range(100): display(image, raw=True)"
        for what, code, count in (("empty cell", "pass", 300), ("100 MB of images", shows, 15)):
            rounds = []
            for kernel in kernels:
                kernel.run(IMAGES)
            for _ in range(count):
                rounds.append([time.sleep(0.01) or time_cell(kernel, code) for kernel in kernels])
                for kernel in kernels:
                    kernel.forget_cells()
            for index, kind in enumerate(kinds):
                report(f"{what}: {kind}", [each[index] for each in rounds])
                ratio = statistics.median(each[index] / each[0] for each in rounds)
                added = statistics.median(each[index] - each[0] for each in rounds)
                print(f"{'  beside stock':58} {1000 * added:+9.2f} ms   ({ratio - 1:+.1%})")
        supervisor = psutil.Process(kernels[2].pid)
        kernels[2].listen_for(1)
        used, cpu = supervisor.memory_full_info(), sum(supervisor.cpu_times()[:2])
        kernels[2].listen_for(20)
        cpu = sum(supervisor.cpu_times()[:2]) - cpu
        print(f"the supervisor: {used.rss / 1e6:.0f} MB resident, {used.uss / 1e6:.0f} MB its own")
        print(f"the supervisor: {1000 * cpu:.0f} ms of CPU in 20 idle seconds")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recoveries, loading, relay)}
    for name in sys.argv[1:] or parts:
        parts[name]()
