"""What sending an array to ``cpu`` costs, and a force: ``python -m tests.benchmarks.transfers``."""

import concurrent.futures
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import nbcancel


def timed(fn, *args, **options):
    began = time.perf_counter()
    fn(*args, **options)
    return time.perf_counter() - began


def memory(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def extra_copies(session, array):
    """How far the peak memory of both processes rises, in sizes of the array."""
    pids = os.getpid(), session.run(os.getpid, device="cpu")
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # restarts the peak
    before = sum(memory(pid, "VmRSS") for pid in pids)
    session.run(len, array, device="cpu")
    return (sum(memory(pid, "VmHWM") for pid in pids) - before) / array.nbytes


def transfers(session):
    session.run(len, np.ones(1), device="cpu")
    print("      MB   send ms   ms per GB   copies in time   extra copies in memory")
    per_byte = []
    for megabytes in (200, 500, 1000, 2000):
        array = np.ones(megabytes * 10**6, np.uint8)
        send = min(timed(session.run, len, array, device="cpu") for _ in range(4))
        copy = min(timed(array.copy) for _ in range(3))
        per_byte.append(send / megabytes)
        print(
            f"{megabytes:8}{send * 1e3:10.0f}{send / megabytes * 1e6:12.0f}"
            f"{send / copy:17.2f}{extra_copies(session, array):25.2f}"
        )
    print(f"Time per byte at 2 GB is {per_byte[-1] / per_byte[0]:.2f}x that at 200 MB (linear: 1).")


def hold_gil(path):
    Path(path).touch()
    sum(range(10**12))


def svd(path):
    matrix = np.random.rand(4000, 4000)
    Path(path).touch()
    np.linalg.svd(matrix)


def force_to_end(session, stuck):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "started")
        step = session.submit(stuck, path, device="cpu")
        while not path.exists():
            time.sleep(0.01)
        time.sleep(0.3)
        began = time.perf_counter()
        step.cancel(force=True)
        concurrent.futures.wait([step])
        return time.perf_counter() - began


def main():
    with nbcancel.Session() as session:
        transfers(session)
        for stuck in (hold_gil, svd):
            times = [force_to_end(session, stuck) * 1e3 for _ in range(7)]
            print(
                f"Force to the step's end, {stuck.__name__}: median {statistics.median(times):.0f}"
                f" ms, worst {max(times):.0f} ms (target: 150)."
            )
        print(f"Reset of cpu: {min(timed(session.reset_devices) for _ in range(5)) * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
