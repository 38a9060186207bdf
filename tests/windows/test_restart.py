"""Forces and full resets. Pools and writable memory maps are left out: under Wine 8,
``os.getppid()`` ends the process, and a file that is mapped for writing has the inode 0.
"""

import psutil
import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL, START_A_THREAD, force
from tests.harness.unsupervised import Restarts
from tests.harness.waiting import wait_until_gone


class TestAfterAnEarlyLoad(Restarts):
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tmp_path_factory):
        with shared_kernel(tmp_path_factory, load=False) as kernel:
            kernel.run("import os; before = 1")
            kernel.loading = kernel.run("%load_ext nbcancel\nprint(before, os.getpid())")
            yield kernel

    def test_loading_leaves_the_first_process_unnoticed(self, shared):
        before, pid = shared.loading.text.split()
        assert (before, shared.loading.replies[0]["execution_count"]) == ("1", 2)
        assert int(pid) != shared.pid

    def test_a_force_frees_the_old_interpreter(self, shared, forced):
        assert not psutil.pid_exists(int(shared.loading.text.split()[1]))
        assert "Not freed" not in forced[0].stderr


def test_after_a_late_load_a_force_lets_go_of_all_but_the_memory(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(f"{START_A_THREAD}import os; log = open('log.txt', 'w')")
    assert "loaded late" in kernel.run("%load_ext nbcancel").stderr
    assert "Not freed: the memory in use" in force(kernel, stuck=FREES_THE_GIL).stderr
    kernel.run("log.close(); os.remove('log.txt')")
    kernel.wait_until_at_rest()
    second = kernel.process()
    psutil.Process(kernel.pid).kill()
    kernel.wait_until(lambda: not second.is_running(), "the kernel to end with the first process")


def test_loading_undoes_no_earlier_code_and_shutdown_ends_an_earlier_interpreters_child(
    start_kernel,
):
    kernel = start_kernel(load=False)
    kernel.run("import atexit, os, subprocess, sys; atexit.register(print);")
    assert "other code had run" in kernel.run("%load_ext nbcancel").stderr
    assert kernel.value("os.getpid()") == kernel.pid
    sleeper = "[sys.executable, '-S', '-c', 'import time; time.sleep(600)']"
    child = kernel.value(f"subprocess.Popen({sleeper}).pid")
    kernel.run("%reset_devices --deep --yes")
    assert psutil.pid_exists(child)
    kernel.manager.shutdown_kernel()
    wait_until_gone(child)
