"""What the device tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.harness.waiting import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]


def pid_in(path):
    """Wait for ``work.mark(path)``."""
    wait_until(path.exists, f"{path.name} to appear")
    return int(path.read_text())


def status(session, name="cpu"):
    return next(device for device in session.devices if device.name == name)


def wait_for_imports(session, module):
    """Wait until replacement workers start with ``module``, or have been found unable to."""
    launcher = session.find_device("cpu").launcher
    wait_until(
        lambda: module in launcher.reported and not launcher.is_importing,
        f"{module} to be imported ahead",
    )


def start_script(folder, code, **environment):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(code))
    return subprocess.Popen(
        [sys.executable, "-u", path],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(folder, code, **environment):
    with start_script(folder, code, **environment) as script:
        try:
            out, err = script.communicate(timeout=2 * PATIENCE)
        finally:
            script.kill()
    assert script.returncode == 0, err
    return out
