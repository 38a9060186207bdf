"""Resident size in a long session, beside a stock kernel: ``python -m tests.benchmarks.growth``."""

import tempfile

from tests.harness.kernel import Kernel
from tests.stress import vitals

# The first ones fill the session's list of steps, which is bounded.
FIRST_CELLS, MORE_CELLS, ROLLBACKS = 1200, 2400, 20


def work(kernel, numbers):
    """Every fourth cell is stopped."""
    for number in numbers:
        if number % 4:
            kernel.run(f"x = {number}; print(x)")
            continue
        # No print says that it has begun: a Stop in mid-print can garble a stock kernel's output.
        cell = kernel.start(f"open('{number}', 'w').close()\nwhile True: pass", stop_on_error=False)
        kernel.wait_until((kernel.folder / str(number)).exists)
        kernel.stop()
        cell.wait()
    return vitals.measure(kernel).resident_mib


def force(kernel, times):
    for _ in range(times):
        kernel.attempt("%%timeout 0.1\nsum(range(10**13))")
    return vitals.measure(kernel).resident_mib


if __name__ == "__main__":
    for name, load in (("stock kernel", False), ("nbcancel", True)):
        with tempfile.TemporaryDirectory() as folder, Kernel(folder, load=load) as kernel:
            fresh = vitals.measure(kernel).resident_mib
            warm = work(kernel, range(FIRST_CELLS))
            last = work(kernel, range(FIRST_CELLS, FIRST_CELLS + MORE_CELLS))
            each = (last - warm) * 1024 / MORE_CELLS
            print(f"{name}: {fresh} MiB, then {warm} MiB, then {each:.1f} KiB more a cell")
            if load:
                kernel.run("%config NbCancel.grace = 0.1")
                before = force(kernel, 3)
                print(f"{(force(kernel, ROLLBACKS) - before) / ROLLBACKS:.2f} MiB more a rollback")
