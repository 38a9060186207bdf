"""A forced cell is abandoned, and the notebook goes on from before it."""

from types import SimpleNamespace

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL

STUCK = {
    "holds the GIL": HOLDS_THE_GIL,
    "frees the GIL": FREES_THE_GIL,
    # It holds the GIL and makes no object, unlike the sum.
    "allocates nothing": "any(__import__('itertools').repeat(False))",
}
BEFORE = """
import nbcancel, random, sqlite3, numpy as np
rows = (n for n in range(9)); next(rows); items = [1]; same = [2]
db = sqlite3.connect(':memory:'); db.execute('create table t as select 7')
class Mine: pass
def draw(): return random.random(), float(np.random.rand())
random.seed(1); np.random.seed(1); expected = draw(); random.seed(1); np.random.seed(1)
"""
# The front end cannot tell: it hears this status only if it happens to have reconnected by then.
NOTE_STARTS = """
def send(*args, real=get_ipython().kernel.session.send, **options):
    if {'execution_state': 'starting'} in args: open('starting', 'w').close()
    return real(*args, **options)
get_ipython().kernel.session.send = send
"""


@pytest.fixture(
    scope="module",
    params=[(name, ipykernel) for name in STUCK for ipykernel in (6, 7)],
    ids="{0[0]}-ipykernel{0[1]}".format,
)
def forced(request, tmp_path_factory):
    """A cell that two Stops have forced, with the cells before, behind and after it."""
    name, ipykernel = request.param
    with shared_kernel(tmp_path_factory, ipykernel) as kernel:
        kernel.run(BEFORE + NOTE_STARTS)
        early = kernel.start("import time; time.sleep(0.2)")  # so that others queue up behind it
        cell = kernel.start_stuck(f"next(rows); draw(); items += same; new = Mine()\n{STUCK[name]}")
        queued = [kernel.start("ran = True") for _ in range(3)]
        kernel.stop()
        kernel.stop_again()
        for each in (cell, *queued):
            each.wait()
        after = kernel.run("salvaged = nbcancel.get_session().steps[-2].salvaged")
        yield SimpleNamespace(
            kernel=kernel, line=STUCK[name], early=early, cell=cell, queued=queued, after=after
        )


@pytest.fixture
def kernel(forced):
    return forced.kernel


def test_the_cell_ends_with_one_error(forced):
    assert [reply["ename"] for reply in forced.cell.replies] == ["Cancelled"]
    assert len(forced.cell.outputs("error")) == 1


def test_the_report_says_what_was_done_and_where_the_cell_was(forced):
    assert "as they were before it" in forced.cell.stdout
    assert f"It was stuck in native code at line 3: {forced.line}" in forced.cell.stdout


def test_each_queued_cell_is_aborted_once(forced, kernel):
    assert [[reply["status"] for reply in c.replies] for c in forced.queued] == [["aborted"]] * 3
    assert not kernel.value("'ran' in globals()")


def test_cells_are_numbered_on(forced):
    cells = forced.early, forced.cell, forced.after
    assert [cell.replies[0]["execution_count"] for cell in cells] == [3, 4, 5]


def test_the_front_end_is_not_told_of_a_new_kernel(kernel):
    assert not (kernel.folder / "starting").exists()


def test_what_the_cell_changed_or_bound_is_undone(kernel):
    assert kernel.value("items, 'new' in globals()") == ([1], False)


def test_what_cannot_be_pickled_is_as_it_was(kernel):
    assert kernel.value("next(rows), db.execute('select * from t').fetchall()") == (1, [(7,)])


def test_random_numbers_go_on_from_before_the_cell(kernel):
    assert kernel.value("draw() == expected")


def test_what_the_cell_changed_or_bound_is_salvaged(kernel):
    assert kernel.value("sorted(salvaged), salvaged['items']") == (["items", "new"], [1, 2])
