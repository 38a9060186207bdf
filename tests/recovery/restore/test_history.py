"""IPython's history has every cell, also across a rollback."""

from tests.harness.stuck import force


def test_history_is_kept(kernel):
    kernel.run("first = 1")
    cells = [force(kernel), kernel.run("second = 2")]
    kernel.run("history = get_ipython().history_manager; history.writeout_cache()")
    query = "select line from history where session = ?"
    stored = kernel.value(f"history.db.execute({query!r}, [history.session_number]).fetchall()")
    assert stored[:5] == [(1,), (2,), (3,), (4,), (5,)]
    assert kernel.value("In[2], In[4]") == ("first = 1", "second = 2")
    assert not any("istory" in cell.text for cell in cells)
