"""A large array is sent once. Later steps get only the chunks that changed."""

import pytest

SPY = """
import numpy as np, pandas as pd, nbcancel.variables as variables
sent = []
answer = getattr(variables.KernelSide.answer, 'real', variables.KernelSide.answer)
def spy(self, question, answer=answer, sent=sent):
    parts = answer(self, question)
    sent.append(sum(memoryview(data).nbytes for _, data in parts))
    return parts
spy.real = answer; variables.KernelSide.answer = spy
a = np.zeros(8 << 20, 'u1')
"""


@pytest.mark.parametrize(
    ("make", "read"), [("x = a", "x.sum()"), ("x = pd.DataFrame(a, copy=False)", "x[0].sum()")]
)
def test_only_changed_chunks_are_sent_again(notebook, make, read):
    notebook.run(SPY + make)
    results = []
    for change in ("", "", "a[-1] = 1", ""):
        notebook.run(change)
        results.append(notebook.run(f"%%step\nint({read})").result)
    assert results == ["0", "0", "1", "1"]
    assert notebook.value("sent") == [8 << 20, 0, 1 << 20, 0]


def test_unused_variables_are_not_sent(notebook):
    notebook.run(SPY)
    notebook.run("%%step\nprint('a')")
    notebook.run("%%step\na = 1; a")
    assert notebook.value("sent, a") == ([], 1)
