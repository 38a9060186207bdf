"""The tour under gVisor, which has a kernel of its own and lacks much of Linux's."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The front end is inside too, as the sandbox has its own network and process ids.
INSIDE = """
import pathlib, resource, tempfile
from tests.harness.kernel import Kernel
from tests.harness.waiting import is_alive, wait_until
from tests.sandboxes import tour

with Kernel(tempfile.mkdtemp()) as kernel:
    print(kernel.run("!dmesg").stdout, tour.abilities(kernel))
    tour.take(kernel, tour.EVERYTHING)
wait_until(lambda: not any(is_alive(each.pid) for each in kernel.tagged_processes()))
"""


@pytest.mark.skipif(not shutil.which("runsc"), reason="runsc is not installed")
def test_everything_works(tmp_path):
    runsc = ["runsc", f"--root={tmp_path}", "--rootless", "--network=none", "--ignore-cgroups"]
    root = Path(__file__).parents[2]
    command = [*runsc, "do", f"--cwd={root}", sys.executable, "-c", INSIDE]
    ended = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert ended.returncode == 0, ended.stderr
    assert "Starting gVisor" in ended.stdout
    assert "a plain cell can always be forced to stop; a crash keeps your variables" in ended.stdout
