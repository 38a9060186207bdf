"""While a forced kernel writes its archive, the snapshot stands by."""

import pytest

from tests.gpus import stand_in
from tests.harness.cgroups import launcher_in, memory_cgroup

BEFORE = """import ctypes, gpu_driver, nbcancel, os, numpy as np
from nbcancel._util import memory
gpu_driver.start()  # so that there can be no rollback
kernel, kept = os.getpid(), 'before'

def deadlock(library):
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        library(None).pthread_mutex_lock(mutex)

class Awkward:
    'Like a GPU value, it is read only in the process that made it.'
    def __init__(self, read):
        self.read = read

    def __reduce__(self):
        if os.getpid() == kernel:
            self.read()
        return int, (7,)
"""


@pytest.fixture
def start(start_kernel, tmp_path_factory):
    def start(read, **options):
        kernel = start_kernel(env=stand_in.environment(tmp_path_factory), **options)
        kernel.run(f"%config NbCancel.grace = 0\n{BEFORE}\nvalue = Awkward(lambda: {read})")
        return kernel

    return start


def get_stuck(kernel, first="pass"):
    """With the GIL free, so that the kernel itself packs."""
    stuck = "with nbcancel.timeout(0.5): deadlock(ctypes.CDLL)"
    return kernel.start(f"kept = 'in the cell'; {first}\n{stuck}", stop_on_error=False)


@pytest.mark.parametrize(
    ("read", "error", "kept"),
    [
        ("deadlock(ctypes.PyDLL)", "DeadlineExceeded", "before"),
        ("ctypes.string_at(0)", "KernelCrashed", "before"),
        ("ctypes.PyDLL(None).usleep(3_000_000)", "DeadlineExceeded", "in the cell"),
    ],
    ids=["freezes", "crashes", "is slow"],
)
def test_it_takes_over_only_if_the_packing_freezes_or_crashes(start, read, error, kept):
    kernel = start(read)
    cell = get_stuck(kernel).wait()
    assert (cell.ename, kernel.value("kept, value")) == (error, (kept, 7))
    assert "Not kept" not in cell.stderr + cell.evalue
    assert len(kernel.process().children()) <= 1  # the snapshot of the cell that asks


RACES = """
import threading, time

class Races:
    'The snapshot finishes its archive while the kernel is in the middle of its own.'
    def __reduce__(self):
        if os.getpid() == kernel:
            open('packing', 'w').close()
            [time.sleep(0.01) or sum(range(10**5)) for _ in range(150)]
        while not os.path.exists('packing'):
            time.sleep(0.01) or sum(range(10**5))
        return int, (7,)

value = Races()
hold_the_gil = threading.Timer(0.2, ctypes.PyDLL(None).usleep, [2_500_000])
"""


def test_a_kernel_that_can_pack_wins_over_a_snapshot_that_was_called_too_soon(start):
    kernel = start("None")
    kernel.run(RACES)
    assert get_stuck(kernel, "hold_the_gil.start()").wait().ename == "DeadlineExceeded"
    assert kernel.value("kept, value") == ("in the cell", 7)


def test_it_is_still_there_after_a_refusal(start):
    kernel = start("None")
    process = kernel.process()
    cell = get_stuck(kernel, "os.environ['PYTHONHOME'] = '/nowhere'").wait_for(
        "Nothing has been changed"
    )
    process.kill()
    assert (cell.wait().status, kernel.value("kept")) == ("error", "before")


@pytest.fixture
def group():
    with memory_cgroup(1000 * 10**6) as group:
        yield group


@pytest.mark.parametrize(
    "read",
    [
        "[(np.ones(10**6), ctypes.CDLL(None).usleep(20_000)) for _ in range(50)]",
        "memory.would_be_fatal(400 * 10**6) and bytearray(1 << 60)",
    ],
    ids=["fills it", "sees that it would"],
)
def test_it_goes_if_the_archive_needs_its_memory(group, start, read):
    kernel = start(read, launcher=launcher_in(group))
    kernel.run("big = np.ones(280 * 10**6 // 8)")
    assert get_stuck(kernel, "big += 1").wait().ename == "DeadlineExceeded"
    assert kernel.value("kept, value, float(big[-1])") == ("in the cell", 7, 2)


def test_a_deep_reset_whose_packing_crashes_keeps_the_variables(start):
    kernel = start("ctypes.string_at(0)")
    assert kernel.attempt("%reset_devices --deep --yes").ename == "KernelCrashed"
    assert kernel.value("kept, value") == ("before", 7)
