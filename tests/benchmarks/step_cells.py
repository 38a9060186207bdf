"""What ``%%step`` costs in a real kernel: ``python -m tests.benchmarks.step_cells``."""

import statistics
import tempfile
import time

from tests.harness.kernel import Kernel

PEAK = """
def memory(field):
    line = next(line for line in open('/proc/self/status') if line.startswith(field))
    return int(line.split()[1]) * 1024
def forget_peak():
    with open('/proc/self/clear_refs', 'w') as file: file.write('5')
    return memory('VmRSS')
"""


def seconds(kernel, code):
    start = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - start


def median(kernel, code, runs):
    return statistics.median(seconds(kernel, code) for _ in range(runs))


def empty_cells(kernel):
    kernel.run("a = np.ones(1 << 27); rows = [[i] for i in range(10**6)]")
    kernel.run("%config NbCancel.snapshot = 'off'")  # or the plain cell would be the slower
    pairs = [(seconds(kernel, "pass"), seconds(kernel, "%%step\npass")) for _ in range(200)]
    kernel.run("%config NbCancel.snapshot = 'auto'")
    plain, step = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    print(f"empty cell, beside 1 GiB unused: plain {plain:.1f} ms, %%step {step:.1f} ms")
    print(f"  extra: {step - plain:.1f} ms (target: under 5)")


def reading_again(kernel):
    first = seconds(kernel, "%%step\na[0]")
    again = median(kernel, "%%step\na[0]", 5)
    copy = median(kernel, "a.copy();", 5)
    print(f"1 GiB array: first read {first:.2f} s, again {again:.2f} s, one copy {copy:.2f} s")
    print(f"  again / copy: {again / copy:.2f} (target: under 1)")
    kernel.run("del a, rows")


def copies(kernel):
    kernel.run(PEAK)
    kernel.run("%%step\nthere = forget_peak()")
    kernel.run("a = np.ones(1 << 26); here = forget_peak()")
    kernel.run("%%step\na[0]; there = memory('VmHWM') - there")
    extra = kernel.value("(there + memory('VmHWM') - here) / a.nbytes")
    print(f"extra memory to send 512 MiB, both processes: {extra:.2f} copies (target: 1)")
    kernel.run("del a")


def add_one(kernel, megabytes):
    kernel.run("%%step\npass")  # the worker lets go of the last array
    kernel.run(f"a = np.ones({megabytes * 10**6 // 8})")
    took = seconds(kernel, "%%step\na += 1")
    kernel.run("del a")
    return took / megabytes * 1000


def growth(kernel):
    for megabytes in (200, 500, 1000, 2000):
        first, *later = (add_one(kernel, megabytes) for _ in range(4))
        again = statistics.median(later)
        print(f"a += 1 on {megabytes} MB: {first:.2f} s per GB at first, then {again:.2f}")


def main():
    with tempfile.TemporaryDirectory() as folder, Kernel(folder) as kernel:
        kernel.run("import numpy as np")
        kernel.run("%%step\nnp.ones(1)")
        for measure in (empty_cells, reading_again, copies, growth):
            measure(kernel)


if __name__ == "__main__":
    main()
