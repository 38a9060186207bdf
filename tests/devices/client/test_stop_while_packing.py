"""A Stop that comes while a call is being packed ends the call's step as well as the cell."""

import pytest

PRELUDE = """
import concurrent.futures, nbcancel, own
session = nbcancel.get_session()
def use(*args): return own.KEPT
def stages():
    try:
        while True: yield
    finally: open('unwound', 'w').close()
"""
OWN = """
KEPT = None
class Slow:
    def __reduce__(self):
        open('began', 'w').close()
        while True: pass
"""
SLOW_PARTS = {
    "a module's value": "own.KEPT = own.Slow(); argument = 1",
    "an argument": "argument = own.Slow()",
    "a global": "slow = own.Slow(); argument = 1\ndef use(*args): return slow",
}
CALLS = {
    "run": "session.run(use, argument, device='cpu')",
    "submit": "session.submit(use, argument, device='cpu')",
    "map": "session.map(use, [argument])",
}


@pytest.fixture
def notebook(kernel):
    (kernel.folder / "own.py").write_text(OWN)
    kernel.run(PRELUDE)
    return kernel


def stop_while_packing(kernel, code):
    """Returns the states of the worker's steps, once they have all ended."""
    began, pid = kernel.folder / "began", kernel.value("__import__('os').getpid()")
    began.unlink(missing_ok=True)
    cell = kernel.start(code, stop_on_error=False)
    kernel.wait_until(began.exists, "the packing")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert kernel.value("__import__('os').getpid()") == pid
    kernel.run("steps = [s for s in session.steps if s.device == 'cpu']")
    kernel.run("concurrent.futures.wait(steps);")
    return kernel.value("[step.state for step in steps]")


@pytest.mark.parametrize("part", SLOW_PARTS)
def test_a_call_ends_as_cancelled(notebook, part):
    notebook.run(SLOW_PARTS[part])
    for count, call in enumerate(CALLS.values(), 1):
        assert stop_while_packing(notebook, call) == ["cancelled"] * count


def test_a_partial_run_lets_its_generator_clean_up(notebook):
    notebook.run("run = session.partial_run(stages, device='cpu'); run.send(None)")
    assert stop_while_packing(notebook, "run.send(own.Slow())") == ["cancelled"]
    assert (notebook.folder / "unwound").exists()


def test_a_partial_run_ends_before_its_first_stage(notebook):
    notebook.run("run = session.partial_run(stages, own.Slow(), device='cpu')")
    assert stop_while_packing(notebook, "run.send(None)") == ["cancelled"]
