"""A cell has a snapshot beside an earlier cell's busy threads, and no fork hangs."""

import pytest

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, crash, force

CELLS = 5
SETUP = """
import hashlib, logging, os, sys, threading, time
going, began, data = True, threading.Semaphore(0), bytes(2**22)
def repeat(work):
    began.release()
    while going: work()
def in_a_new_thread(work):
    thread = threading.Thread(target=work); thread.start(); thread.join()
"""
NUMPY = "import numpy as np; small, large = np.ones((20, 20)), np.ones((300, 300))"


@pytest.fixture
def kernel(start_kernel, tmp_path):
    kernel = start_kernel(env={"NBCANCEL_LOG": str(tmp_path / "log"), "OPENBLAS_NUM_THREADS": "2"})
    kernel.run(SETUP)
    return kernel


def keep_busy(kernel, *expressions):
    """Start a thread for each expression, which evaluates it again and again."""
    works = "".join(f"lambda: {expression}, " for expression in expressions)
    kernel.run(
        f"threads = [threading.Thread(target=repeat, args=[w], daemon=True) for w in ({works})]\n"
        "for thread in threads: thread.start(); began.acquire()"
    )


def count_snapshots(kernel, cells=CELLS):
    log = kernel.folder / "log"
    before = log.read_text().count("forked snapshot")
    for _ in range(cells):
        kernel.run("pass")
    return log.read_text().count("forked snapshot") - before


@pytest.mark.parametrize(
    "expressions",
    [["1", "2"], ["(small @ small).sum()"], ["hashlib.sha256(data)"] * 2],
    ids=["python", "numpy", "hashlib"],
)
def test_each_cell_has_a_snapshot_beside_busy_threads(kernel, expressions):
    kernel.run(f"{NUMPY}; sys.setswitchinterval(0.001)")  # or each cell takes a second
    keep_busy(kernel, *expressions)
    assert count_snapshots(kernel) == CELLS


@pytest.mark.parametrize(
    "expressions",
    [["large @ large"] * 2, ["in_a_new_thread(lambda: large @ large)"]],
    ids=["two threads", "new threads"],
)
def test_a_hook_that_lets_a_thread_into_blas_hangs_nothing(kernel, expressions):
    kernel.run(f"{NUMPY}; os.register_at_fork(before=lambda: time.sleep(0.001))")
    keep_busy(kernel, *expressions)
    assert count_snapshots(kernel, cells=20)
    kernel.run("going = False\nfor thread in threads: thread.join()")


def test_an_endless_native_call_prevents_a_snapshot_only_if_it_may_be_blas(kernel):
    keep_busy(kernel, FREES_THE_GIL)
    assert count_snapshots(kernel) == CELLS
    kernel.run(NUMPY)
    assert count_snapshots(kernel) == 0
    assert "another thread was in a long native call" in (kernel.folder / "log").read_text()


def test_hooks_stay_paired_when_there_is_no_fork(kernel):
    kernel.run(
        f"{NUMPY}; lock = threading.Lock()\n"
        "os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)"
    )
    keep_busy(kernel, FREES_THE_GIL)
    assert kernel.value("lock.locked()") is False


@pytest.mark.parametrize("stuck", [HOLDS_THE_GIL, FREES_THE_GIL], ids=["held", "free"])
@pytest.mark.parametrize(
    "expression",
    ["1", "(log.warning('busy'), print(end=''))", "large @ large"],
    ids=["python", "output", "blas"],
)
def test_a_cell_is_rolled_back_beside_a_busy_thread(kernel, expression, stuck):
    kernel.run(
        f"{NUMPY}; x = 1\n"
        "log = logging.getLogger('mine'); log.addHandler(logging.FileHandler('mine.log'))"
    )
    keep_busy(kernel, expression)
    assert "as they were before it" in force(kernel, "x = 2", stuck).stdout
    assert kernel.value("x, log.warning('free'), int((large @ large)[0, 0])") == (1, None, 300)


@pytest.mark.parametrize("use", ["np.random.rand(10**6)", "file.write(data)"])
def test_a_lock_that_the_busy_thread_held_is_free_afterwards(kernel, use):
    kernel.run(f"{NUMPY}; import numpy.random; file = open(os.devnull, 'wb')")
    keep_busy(kernel, use)
    assert "as they were before it" in force(kernel).stdout
    kernel.run(f"{use};")


SLOW_TO_IMPORT = """
import threading, __main__
if threading.current_thread().name == "slow":
    __main__.began.release()
    threading.Event().wait()
whole = True
"""


def leave_a_thread_importing(kernel):
    (kernel.folder / "slow.py").write_text(SLOW_TO_IMPORT)
    kernel.run(
        "threading.Thread(target=__import__, args=['slow'], name='slow', daemon=True).start()\n"
        "began.acquire()"
    )


@pytest.mark.parametrize("stuck", [HOLDS_THE_GIL, FREES_THE_GIL], ids=["held", "free"])
def test_a_module_that_a_thread_was_importing_is_whole_afterwards(kernel, stuck):
    leave_a_thread_importing(kernel)
    assert "another thread was importing slow" in force(kernel, stuck=stuck).stdout
    assert kernel.value("len(data), __import__('slow').whole") == (2**22, True)


def test_a_snapshot_does_not_wait_for_a_lost_threads_import(kernel):
    leave_a_thread_importing(kernel)
    kernel.run(
        "class ImportsToBePickled:\n"
        "    def __reduce__(self): import slow; return int, ('7',)\n"
        "x = ImportsToBePickled()"
    )
    crash(kernel)
    assert kernel.value("x") == 7
