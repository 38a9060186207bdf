"""Puts a notebook through each kind of recovery. Many cases share one, as each takes seconds."""

import contextlib
import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import HOLDS_THE_GIL, SEGFAULTS, crash, report_of

ROLLBACKS = ["force", "crash"]
#: A force that a snapshot answers with a restart, and a deep reset.
RESTARTS = ["move", "deep"]
# It stands for a runtime, which would take seconds to import.
_FORBID_ROLLBACK = """__import__('nbcancel.recovery.snapshot.forking', fromlist='_') \
    ._openmp.hangs_in_a_child = True"""


def needs(*modules):
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@dataclass
class Recovered:
    kernel: object
    way: str
    #: What was said after the first Stop, and what was said afterwards.
    warning: str
    report: str

    def says_of(self, name):
        """What the report says of a variable, or "" if it is not named as lost."""
        return _said_of(name, self.report)

    def warned_of(self, name):
        return _said_of(name, self.warning)

    def outside(self, code):
        """What another process prints for the code, in the notebook's folder."""
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=self.kernel.folder, text=True).strip()


def _said_of(name, text):
    lines = re.findall(r"(?m)^(?:Not kept|nbcancel: trouble after the restart): (.*)", text)
    pattern = rf"(?:^|; )(?:\w+, )*{name}(?:, \w+)* (\(.*)"
    return " ".join(found for line in lines for found in re.findall(pattern, line))


def recover(kernel, way, during="pass"):
    """Run ``during`` in the cell that is abandoned."""
    warning = ""
    if way == "move":
        kernel.run(_FORBID_ROLLBACK)
    if way == "crash":
        report = crash(kernel, f"{during}\n{SEGFAULTS}").evalue
    elif way == "deep":
        report = kernel.run(f"{during}\n%reset_devices --deep --yes").text
    else:
        cell = kernel.start_stuck(f"{during}\n{HOLDS_THE_GIL}", stop_on_error=False)
        kernel.stop()
        warning = cell.wait_for_advice("Forcing it now").advice
        kernel.stop_again()
        assert cell.wait().ename == "Cancelled", cell.traceback
        report = report_of(cell)
    return Recovered(kernel, way, warning, f"{report}\n{kernel.run('pass').text}")


@contextlib.contextmanager
def recovered(tmp_path_factory, way, setup, during="pass", **options):
    """For a fixture of a class or module."""
    with shared_kernel(tmp_path_factory, **options) as kernel:
        kernel.run(setup)
        yield recover(kernel, way, during)
