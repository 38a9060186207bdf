"""When there is a snapshot, and when it goes."""

import os
import signal

from tests.harness.stuck import HOLDS_THE_GIL
from tests.harness.waiting import wait_until, wait_until_gone

CHILDREN = "len(__import__('psutil').Process().children())"


def test_it_lives_only_as_long_as_its_cell(kernel):
    assert kernel.value(CHILDREN) == 1
    wait_until(lambda: not kernel.process().children(), "the snapshot to go")


def test_it_can_be_turned_off(kernel):
    kernel.run("%config NbCancel.snapshot = 'off'")
    wait_until(lambda: not kernel.process().children(), "that cell's snapshot to go")
    assert kernel.value(CHILDREN) == 0


def test_a_killed_supervisor_takes_the_kernel_and_its_snapshot_with_it(kernel):
    current = kernel.process()
    kernel.start_stuck(HOLDS_THE_GIL)
    (snapshot,) = current.children()
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until_gone(current.pid, snapshot.pid)
