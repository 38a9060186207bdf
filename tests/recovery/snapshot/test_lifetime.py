"""When there is a snapshot, and when it goes."""

import os
import signal

import psutil

from tests.harness.cgroups import memory_limit
from tests.harness.stuck import HOLDS_THE_GIL
from tests.harness.waiting import wait_until, wait_until_gone

CHILDREN = "len(__import__('psutil').Process().children())"


def test_it_lives_only_as_long_as_its_cell(kernel):
    assert kernel.value(CHILDREN) == 1
    wait_until(lambda: not psutil.Process(kernel.pid).children(), "the snapshot to go")


def test_it_can_be_turned_off(kernel):
    kernel.run("%config NbCancel.snapshot = 'off'")
    wait_until(lambda: not psutil.Process(kernel.pid).children(), "that cell's snapshot to go")
    assert kernel.value(CHILDREN) == 0


def test_memory_that_runs_short_costs_the_snapshot_and_not_the_kernel(start_kernel):
    kernel = start_kernel(load=False)
    with memory_limit(kernel.pid, 1000 * 2**20), kernel:
        kernel.run("%load_ext nbcancel")
        kernel.run("import numpy as np, psutil; big = np.ones(600 * 2**17)")
        alive = "sum(child.status() != 'zombie' for child in psutil.Process().children())"
        cell = kernel.run(f"before = {alive}; big += 1\nbefore, {alive}")
        assert cell.result == "(1, 0)"
        kernel.run("more = np.ones(220 * 2**17)")
        assert kernel.value("len(psutil.Process().children()), float(big[-1])") == (0, 2)


def test_a_killed_kernel_takes_its_snapshot_with_it(kernel):
    kernel.start_stuck(HOLDS_THE_GIL)
    (snapshot,) = psutil.Process(kernel.pid).children()
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until_gone(snapshot.pid)
