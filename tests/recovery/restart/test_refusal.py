"""A restart that cannot be done says why, and leaves the kernel as it is."""

import pytest

from tests.harness.stuck import FREES_THE_GIL

pytestmark = pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("os.environ['PYTHONHOME'] = '/nowhere'", "a new Python process does not start"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, -1))", "File too large"),
    ],
    ids=["no interpreter", "no large file"],
)
BEFORE = "import os, resource; big = bytes(10**6); rows = (n for n in range(3))"


def test_a_deep_reset_resets_nothing(kernel, sabotage, cause):
    kernel.run(f"{BEFORE}\n{sabotage}")
    cell = kernel.attempt("%reset_devices --deep --yes")
    assert (cell.status, "nothing was reset" in cell.stderr) == ("error", True)
    assert cause in cell.stderr
    assert kernel.value("next(rows), len(big)") == (0, 10**6)


def test_a_forced_cell_is_left_running(kernel, sabotage, cause):
    kernel.run("%config NbCancel.snapshot = 'off'\n%config NbCancel.grace = 0")
    kernel.run(f"{BEFORE}\n{sabotage}")
    cell = kernel.start(f"%%timeout 0.1\n{FREES_THE_GIL}").wait_for("Nothing has been changed")
    assert cause in cell.stderr
    assert not cell.ended
