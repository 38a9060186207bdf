"""Waiting on conditions."""

import contextlib
import time

import psutil

PATIENCE = 90


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Poll until ``condition()`` is true, and return its value."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > end:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.005)
    return value


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(*pids):
    wait_until(lambda: not any(map(is_alive, pids)), f"the processes {pids} to end")
