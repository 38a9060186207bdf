"""Real limits: an address space, a cgroup, a file size, and a tiny file system that is full."""

import os

import psutil
import pytest

from nbcancel._util import memory
from tests.harness.cgroups import memory_limit
from tests.harness.stuck import roll_back

PRELUDE = """
import os, resource, nbcancel, numpy as np, psutil

def cap(megabytes):
    limit = psutil.Process().memory_info().vms + megabytes * 10**6 if megabytes else -1
    resource.setrlimit(resource.RLIMIT_AS, (limit, -1))

session, small = nbcancel.get_session(), np.arange(5)
"""
# Or each new thread would reserve 64 MB of the address space.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}


def with_a_resident(kernel):
    kernel.run(PRELUDE)
    kernel.run("%%step\nnumbers = (n for n in range(9))\nworker = os.getpid()")
    return kernel


def check_nothing_is_lost(kernel):
    kernel.run("%%step\nnext(numbers)\nassert os.getpid() == worker and small.sum() == 10")


def test_a_worker_that_has_no_memory_for_its_inputs(start_kernel):
    kernel = with_a_resident(start_kernel(env=ONE_ARENA))
    kernel.run("large = np.zeros(25_000_000)")
    kernel.run("%%step\nballast = (n for n in [np.zeros(25_000_000)])\ncap(150)")
    for code in ("%%step\nlarge += 1", "session.run(len, large, device='cpu')"):
        cell = kernel.attempt(code)
        assert cell.ename == "MemoryError"
        assert "the worker has no memory left for the 200 MB" in cell.evalue
        check_nothing_is_lost(kernel)
    kernel.run("del ballast")
    assert kernel.value("session.run(len, large, device='cpu'), bool(large.any())") == (
        25_000_000,
        False,
    )


def test_a_kernel_that_has_no_memory_for_the_results(start_kernel):
    kernel = with_a_resident(start_kernel(env=ONE_ARENA))
    kernel.run("large = np.zeros(25_000_000)\ncap(150)")
    for code in ("session.run(np.zeros, 25_000_000, device='cpu')", "%%step\nlarge += 1\nx = 1"):
        cell = kernel.attempt(code)
        assert cell.ename == "MemoryError"
        assert "this process has no memory left for the 200 MB" in cell.evalue
        check_nothing_is_lost(kernel)
    assert kernel.value("bool(large.any()), 'x' in globals()") == (False, False)

    cell = kernel.run("%%step\nmade = np.zeros(25_000_000)\nmade[7] = x = 7")
    assert "no memory left for made" in cell.stderr
    behind = kernel.run("%%step --background\nlate = np.zeros(25_000_000)")
    kernel.run("%wait")
    behind.wait_for("no memory left for late")
    kernel.run("cap(0)")
    assert kernel.value("x, int(made.fetch()[7]), len(late.fetch())") == (7, 7, 25_000_000)
    kernel.run("%%step\nassert not large.any()")


def test_a_container_that_has_no_room_for_a_second_copy(start_kernel):
    kernel = start_kernel(load=False, env={"TMPDIR": "/dev/shm"})
    with memory_limit(kernel.pid, 900 * 10**6), kernel:
        kernel.run("%load_ext nbcancel")
        with_a_resident(kernel).run("large = np.ones(65_000_000)")
        for code in ("%%step\nlarge += 1", "session.run(len, large, device='cpu')"):
            assert kernel.attempt(code).ename == "MemoryError"
        check_nothing_is_lost(kernel)
        kernel.run("%reset_devices --deep --yes")  # through a disk, which TMPDIR is not
        assert kernel.value("float(large.sum())") == 65_000_000


def test_what_the_machine_cannot_hold_is_known_beforehand():
    assert memory.would_be_fatal(psutil.virtual_memory().total + psutil.swap_memory().total + 1)
    assert not memory.would_be_fatal(2**20)


def test_a_deep_reset_that_has_no_memory_resets_nothing(start_kernel):
    kernel = with_a_resident(start_kernel(env=ONE_ARENA))
    # Not enough to pack it, and not enough to load it again.
    for value in ("'é' * 200_000_000", "bytes(200_000_000)"):
        kernel.run(f"blob = None; cap(0); blob = {value}; cap(100)")
        cell = kernel.attempt("%reset_devices --deep --yes")
        assert "nothing was reset, as there is not enough memory to save blob" in cell.stderr
        assert kernel.value("len(blob)") == 200_000_000
    kernel.run("cap(0)")
    check_nothing_is_lost(kernel)
    kernel.run("cap(350)\n%reset_devices --deep --yes")  # room for one copy is enough
    assert kernel.value("len(blob)") == 200_000_000


def test_a_deep_reset_that_may_write_no_large_file_resets_nothing(kernel):
    with_a_resident(kernel).run("resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, -1))")
    for code in ("large = np.zeros(100_000)", "del large"):  # the variables, then the manifest
        kernel.run(code)
        cell = kernel.attempt("%reset_devices --deep --yes")
        assert "nothing was reset" in cell.stderr and "File too large" in cell.stderr
    check_nothing_is_lost(kernel)


@pytest.fixture
def on_a_full_disk(start_kernel, tmp_path):
    """A kernel whose folder, log and TMPDIR are on a file system with no block or inode left.

    IPython prints at any time that it cannot write its history, so ``Kernel.value`` is of no use.
    """
    mount = 'mount -t tmpfs -o size=4m,nr_inodes=100 tiny "$0" && cd "$0" && exec "$@" >log 2>&1'
    kernel = start_kernel(
        launcher=["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(tmp_path)],
        env={"TMPDIR": str(tmp_path)},
    )
    kernel.run(PRELUDE + "import tempfile\ntempfile.gettempdir()\nlarge = np.ones(10**6)")
    kernel.run("!cat /dev/zero > filling; while touch $RANDOM$((n += 1)); do :; done")
    assert "No space left" in kernel.attempt("open('more', 'w')").evalue
    return kernel


def test_transfers_and_a_force_do_without_the_disk(on_a_full_disk):
    kernel = on_a_full_disk
    kernel.run("%%step\nlarge += 1")
    kernel.run("%%step --background\nimport time\ntime.sleep(3600)")
    roll_back(kernel)
    kernel.run("assert large.sum() == 2 * 10**6")


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python has no files in memory")
def test_a_deep_reset_does_without_the_disk(on_a_full_disk):
    kernel = on_a_full_disk
    kernel.run("rows = (n for n in range(3))")
    kernel.run("%%step --background\nimport time\ntime.sleep(3600)")
    kernel.run("%reset_devices --deep --yes")
    kernel.run("assert large.sum() == 10**6 and 'rows' not in globals()")
    zombies = "[p for p in psutil.Process().children() if p.status() == 'zombie']"
    kernel.wait_until(lambda: kernel.run(zombies).result == "[]", "old workers to be reaped")


def test_a_deep_reset_that_needs_the_full_disk_resets_nothing(on_a_full_disk):
    kernel = on_a_full_disk
    kernel.run("rows = (n for n in range(3))")
    kernel.run("vars(os).pop('memfd_create', None);")  # as in conda's Python
    cell = kernel.attempt("%reset_devices --deep --yes")
    assert cell.status == "error"
    assert "nothing was reset" in cell.stderr and "No space left" in cell.stderr
    kernel.run("assert large.sum() == 10**6 and next(rows) == 0")
