"""Cells that run out of memory, in real cgroups."""

import contextlib
import re

import pytest

from tests.harness.cgroups import kills_in, launcher_in, memory_cgroup
from tests.harness.kernel import Kernel
from tests.harness.stuck import HOLDS_THE_GIL, START_A_THREAD

LIMIT = 1000 * 10**6
BEFORE = "import numpy as np; big = np.ones(300 * 10**6 // 8); rows = (n for n in range(9))"
APPENDS = "parts = []\nwhile True: parts.append(np.ones(10**6))"
TOO_LARGE = {
    "join": (
        "import pandas as pd; df = pd.DataFrame({'k': np.zeros(15_000, int), 'v': 1.0})",
        "joined = df.merge(df, on='k')",
    ),
    "DBSCAN": (
        "from sklearn.cluster import DBSCAN; X = np.random.rand(60_000, 2)",
        "DBSCAN(eps=5).fit(X)",
    ),
    "appending": ("pass", APPENDS),
}


@pytest.fixture
def limited(tmp_path, no_process_is_left_behind):
    """Starts a kernel under the limit, and returns it with its cgroup."""
    with contextlib.ExitStack() as stack:

        def start(before_loading="", **options):
            group = stack.enter_context(memory_cgroup(LIMIT))
            launcher = launcher_in(group, **options)
            kernel = stack.enter_context(Kernel(tmp_path, load=False, launcher=launcher))
            kernel.run(f"{before_loading}%load_ext nbcancel")
            kernel.run(BEFORE)
            return kernel, group

        yield start


def runs_out(kernel, code):
    cell = kernel.attempt(code)
    assert cell.ename == "MemoryError", cell.traceback
    figures = re.search(
        r"limit is 1.0 GB. The kernel had grown from \d+ MB to ([\d.]+) (.B)", cell.evalue
    )
    assert figures, cell.evalue
    assert float(figures[1]) * (1000 if figures[2] == "GB" else 1) > 500
    return cell


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_cell_that_is_too_large_ends_with_the_variables_intact(limited, name):
    (kernel, _), (before, code) = limited(), TOO_LARGE[name]
    # A full collection in the cell would write to every object, and make the snapshot costly.
    kernel.run(f"{before}\nimport gc; gc.collect()")
    cell = runs_out(kernel, code)
    assert code.splitlines()[-1] in cell.evalue
    assert kernel.value("float(big.sum()), next(rows)") == (37_500_000, 0)


@pytest.mark.parametrize(
    "options", [{"kills_group": True}, {"before_loading": START_A_THREAD}], ids=["group", "late"]
)
def test_where_the_systems_kill_would_be_the_end_the_cell_is_ended_first(limited, options):
    kernel, group = limited(**options)
    # At full speed, a machine that runs other tests too may give the supervisor no core in time.
    runs_out(kernel, f"import time\n{APPENDS}; time.sleep(0.02)")
    assert kills_in(group) == 0
    assert kernel.value("float(big.sum()), next(rows)") == (37_500_000, 0)


def test_a_cheap_snapshot_stays_while_memory_is_short(limited):
    kernel, _ = limited()
    kernel.run("more = np.ones(520 * 10**6 // 8)")
    runs_out(kernel, APPENDS)
    assert kernel.value("len(more), next(rows)") == (65_000_000, 0)


@pytest.mark.parametrize("kills_group", [False, True])
def test_a_cell_that_fits_only_without_its_snapshot_fits(limited, kills_group):
    kernel, group = limited(kills_group=kills_group)
    kernel.run("more = np.ones(350 * 10**6 // 8)")
    kernel.run("big += 1; more += 1")
    kernel.run("del more; other = np.ones(500 * 10**6 // 8)")
    assert kernel.value("float(big[-1]), next(rows)") == (2, 0)
    assert kills_in(group) == 0


def test_a_snapshot_that_was_in_the_way_has_left_its_archive(limited):
    kernel, _ = limited()
    cell = runs_out(kernel, f"big += 1\n{APPENDS}")
    assert "saved to disk" in cell.evalue
    assert "Not kept: rows" in cell.evalue
    assert kernel.value("float(big.sum())") == 37_500_000


def test_such_a_cell_can_still_be_forced(limited):
    kernel, _ = limited()
    cell = kernel.start_stuck(f"big += 1; more = np.ones(300 * 10**6 // 8)\n{HOLDS_THE_GIL}")
    kernel.stop()
    kernel.stop_again()
    assert (cell.wait().ename, "saved to disk" in cell.stdout) == ("Cancelled", True)
    assert kernel.value("float(big.sum())") == 37_500_000


@pytest.mark.parametrize("wait", ["while True: pass", HOLDS_THE_GIL])
def test_the_line_shows_memory_once_the_limit_is_near(limited, wait):
    kernel, _ = limited()
    cell = kernel.start("while True: pass", stop_on_error=False)
    kernel.wait_for_widgets("line 1 while True")
    assert "memory" not in kernel.widget_text()
    kernel.stop()
    cell.wait()
    kernel.start(f"more = np.ones(450 * 10**6 // 8)\n{wait}")
    kernel.wait_for_widgets(r"memory: 8\d\d MB of 1.0 GB")
