"""Rollbacks pile nothing up."""

from types import SimpleNamespace

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import force, roll_back
from tests.harness.waiting import wait_until
from tests.stress import vitals

MEASURE = """dict(
    threads=(me := __import__('psutil').Process()).num_threads(),
    depth=len(__import__('traceback').extract_stack()),
    resident=me.memory_info().rss,
)"""


@pytest.fixture(scope="module")
def twenty(tmp_path_factory):
    """A kernel after twenty forces, and its measures after the sixth and the last."""
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run("%steps")
        samples = []
        for _ in range(20):
            roll_back(kernel, "saved = bytes(5_000_000)")
            kernel.run("import ctypes; ctypes.CDLL(None).malloc_trim(0);")  # free memory is no pile
            samples.append(SimpleNamespace(**kernel.value(MEASURE)))
            if len(samples) == 6:
                samples[-1].descriptors = vitals.measure(kernel).descriptors
        yield SimpleNamespace(kernel=kernel, early=samples[5], last=samples[-1])


def test_twenty_forces_leave_only_the_supervisor_and_the_kernel(twenty):
    wait_until(lambda: len(twenty.kernel.processes()) == 2, "the other processes to end")


def test_twenty_forces_pile_up_no_descriptors(twenty):
    kernel, early = twenty.kernel, twenty.early.descriptors
    kernel.wait_until(lambda: vitals.measure(kernel).descriptors <= early, "a flat count")


def test_twenty_forces_pile_up_no_threads(twenty):
    assert twenty.last.threads <= twenty.early.threads + 2


def test_twenty_forces_leave_the_stack_as_deep_as_it_was(twenty):
    assert twenty.last.depth == twenty.early.depth


def test_twenty_forces_keep_only_the_latest_salvages(twenty):
    # Each force retires about 1 MB of sockets. Keeping every salvage would add 70 MB.
    assert twenty.last.resident < twenty.early.resident + 35e6


def test_a_value_from_before_a_rollback_is_freed_as_soon_as_it_is_deleted(kernel):
    kernel.run("import gc; gc.disable(); file = open('out', 'w'); file.write('flushed');")
    roll_back(kernel, "file.name")
    kernel.run("del file")
    assert (kernel.folder / "out").read_text() == "flushed"


def test_a_rollback_keeps_nothing_of_a_background_step(kernel):
    """The stacks of the threads that it loses are never freed."""
    kernel.run("import numpy as np, os, time\nbig = np.ones(10**7)")
    before = vitals.measure(kernel)
    waits = "print(len(big))\nwhile not os.path.exists('go'):\n    time.sleep(0.01)"
    kernel.run(f"%%step --background\n{waits}").wait_for("10000000")
    assert "Not kept" not in force(kernel).stderr
    kernel.run("open('go', 'w').close()\n%wait")
    kernel.wait_until(lambda: vitals.measure(kernel).resident_mib < before.resident_mib + 50)


def test_a_rollback_keeps_no_file_that_the_panel_was_reading(kernel):
    measures_all_the_time = """
        import os, time
        from nbcancel._util import spawn
        from nbcancel.devices.resources import resident_bytes
        def measure():
            while resident_bytes([os.getpid()] * 50):
                time.sleep(0.0001)
        spawn('panel', measure);
    """
    roll_back(kernel)
    before = vitals.measure(kernel).descriptors
    for _ in range(5):
        kernel.run(measures_all_the_time)
        roll_back(kernel)
    kernel.wait_until(lambda: vitals.measure(kernel).descriptors <= before, "a flat count")
