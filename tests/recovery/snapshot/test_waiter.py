"""After a rollback, the process that Jupyter started still stands for the whole kernel."""

import os
import signal

import pytest

from tests.harness.stuck import force
from tests.harness.waiting import PATIENCE, wait_until_gone


@pytest.mark.parametrize("how", ["shut down", "restart", "kill the first pid"])
def test_the_kernel_ends_completely_afterwards(each_kernel, how):
    kernel = each_kernel
    kernel.run("import subprocess; server = subprocess.Popen(['sleep', '600'])")
    force(kernel)
    kernel.start_stuck("while True: pass")
    pids, process = [p.pid for p in kernel.processes()], kernel.manager.provisioner.process
    if how == "shut down":
        kernel.stop()
        kernel.manager.request_shutdown()
        assert process.wait(PATIENCE) == 0
    elif how == "restart":
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(PATIENCE)
    else:
        os.kill(process.pid, signal.SIGKILL)
    wait_until_gone(*pids)
