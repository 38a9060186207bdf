"""The front end's Stop, in a real kernel."""

import random
import time

import pytest

SPIN = "print('began', flush=True)\nwhile True: pass"


def stopped(kernel, code):
    cell = kernel.start(code, stop_on_error=False).wait_for("began")
    kernel.stop()
    return cell.wait()


@pytest.mark.parametrize("ipykernel", [6, 7])
@pytest.mark.parametrize("mode", ["signal", "message"])
def test_stop_cancels_the_cells_manager(start_kernel, ipykernel, mode):
    kernel = start_kernel(ipykernel, interrupt_mode=mode)
    assert kernel.value("__import__('ipykernel').version_info[0]") == ipykernel
    kernel.run("import asyncio, nbcancel, threading, time; calls = []")
    stuck = ["while True: pass", "time.sleep(600)", "await asyncio.sleep(600)"]
    stuck += ["while True: await asyncio.sleep(0)", "threading.Event().wait()", "input()"]
    for code in stuck:
        cell = stopped(
            kernel,
            "nbcancel.context().register_callback(lambda: calls.append(1))\n"
            f"print('began', flush=True)\n{code}",
        )
        assert (cell.ename, cell.evalue) == ("Cancelled", "Stop was pressed")
        assert len(cell.outputs("error")) == 1
        assert kernel.value("nbcancel.get_session().steps[-2].state") == "cancelled"
    assert kernel.value("len(calls)") == len(stuck)


def test_the_traceback_shows_the_cell_and_nothing_of_ours(kernel):
    cell = stopped(kernel, "def f():\n    print('began', flush=True)\n    while True: pass\nf()")
    assert "----> 4 f()" in cell.traceback
    assert "nbcancel" not in cell.traceback
    cell = kernel.attempt("%%timeout 50ms\nimport threading\nthreading.Event().wait()")
    assert "----> 3 threading.Event().wait()" in cell.traceback
    assert "It was in threading.Condition.wait." in cell.traceback


@pytest.mark.parametrize("wait", ["time.sleep(600)", "await asyncio.sleep(600)"])
def test_a_handler_finishes_but_the_cell_still_fails(each_kernel, wait):
    each_kernel.run("import asyncio, time")
    code = f"""try:
    print('began', flush=True); {wait}
except KeyboardInterrupt:
    time.sleep(0.2); print('saved')
print('after')"""
    cell, queued = each_kernel.start(code), each_kernel.start("print('queued')")
    cell.wait_for("began")
    each_kernel.stop()
    assert cell.wait().stdout == "began\nsaved\nafter\n"
    assert (cell.ename, queued.wait().status) == ("Cancelled", "aborted")


def test_an_error_during_clean_up_is_shown(kernel):
    cell = stopped(kernel, "try:\n  print('began', flush=True)\n  while 1: pass\nfinally: 1 / 0")
    assert cell.ename == "Cancelled"
    assert "ZeroDivisionError" in cell.traceback


@pytest.mark.parametrize(
    "code",
    [
        "while True:\n  try: print('began', flush=True); time.sleep(600)\n  except: pass",
        "while True:\n  try: print('began', flush=True); await asyncio.sleep(600)\n  except: pass",
        "signal.signal(signal.SIGINT, signal.SIG_IGN)\n" + SPIN,
        "signal.signal(signal.SIGINT, lambda *_: None)\n" + SPIN,
    ],
    ids=["swallows", "swallows while awaiting", "ignores", "handles"],
)
def test_the_second_stop_forces(each_kernel, code):
    each_kernel.run("import asyncio, signal, time")
    cell = each_kernel.start(code, stop_on_error=False).wait_for("began")
    each_kernel.stop()
    cell.wait_for_advice("press Stop again")
    assert not cell.ended
    each_kernel.stop_again()
    assert cell.wait().ename == "Cancelled"
    assert stopped(each_kernel, SPIN).ename == "Cancelled"


def test_a_handler_that_passes_the_interrupt_on_later(kernel):
    code = """import signal
got = []
old = signal.signal(signal.SIGINT, lambda *args: got.append(args))
print('began', flush=True)
while not got: pass
print('saved'); signal.signal(signal.SIGINT, old)
old(*got[0])
while True: pass"""
    cell = stopped(kernel, code)
    assert (cell.stdout, cell.ename) == ("began\nsaved\n", "Cancelled")


def test_a_double_click_counts_once(kernel):
    code = """import nbcancel, os, signal, time
try:
    os.kill(os.getpid(), signal.SIGINT); time.sleep(600)
except KeyboardInterrupt:
    os.kill(os.getpid(), signal.SIGINT); time.sleep(0.2)
    print(nbcancel.context().is_forced)"""
    assert kernel.attempt(code).stdout == "False\n"


def test_only_the_third_stop_breaks_a_shield(kernel):
    code = """import nbcancel, time
with nbcancel.shield():
    print('began', flush=True)
    while not nbcancel.context().is_forced: time.sleep(0.01)
    time.sleep(0.2); print('held', flush=True); time.sleep(600)"""
    cell = kernel.start(code).wait_for("began")
    kernel.stop()
    cell.wait_for_advice("Stop a third time")
    kernel.stop_again()
    cell.wait_for("held")
    kernel.stop_again()
    assert cell.wait().ename == "Cancelled"


def test_stop_is_seen_while_native_code_runs(kernel):
    code = """import ctypes, nbcancel, signal
libc = ctypes.CDLL(None); semaphore = ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(semaphore)
nbcancel.context().register_callback(lambda: libc.pthread_mutex_unlock(semaphore))
print('began', flush=True); libc.pthread_mutex_lock(semaphore)"""
    assert stopped(kernel, code).ename == "Cancelled"


def test_stop_on_an_idle_kernel_does_nothing(each_kernel):
    each_kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)")
    for _ in range(20):
        each_kernel.stop()
        assert each_kernel.value("s.state") == "running"
    stopped(each_kernel, SPIN)
    assert each_kernel.value("s.state") == "running"


def test_stop_at_any_moment_loses_no_reply(each_kernel):
    each_kernel.run("import asyncio, nbcancel; session = nbcancel.get_session(); kept = 7")
    rng, cells = random.Random(0), []
    codes = [
        "pass",
        "for _ in range(40000): pass",
        "await asyncio.sleep(0.002)",
        "for _ in range(20): session.run(int)",
        "for _ in range(40):\n  with nbcancel.shield(), nbcancel.timeout(9): pass",
        "1 / 0",
    ]
    for _ in range(150):
        cells.append(each_kernel.start(rng.choice(codes), stop_on_error=False))
        time.sleep(rng.uniform(0, 0.008))  # not a wait: it picks the moment to strike
        each_kernel.stop()
        cells[-1].wait()
    assert each_kernel.value("kept") == 7
    assert each_kernel.value("[s.done() for s in session.steps].count(False)") == 1
    assert {len(cell.replies) for cell in cells} == {1}
    assert "Cancelled" in {cell.ename for cell in cells}
    assert {cell.ename for cell in cells} <= {None, "Cancelled", "ZeroDivisionError"}


def test_a_stop_that_ipython_swallows_still_ends_the_cell(kernel):
    (kernel.folder / "spin.py").write_text(SPIN)
    assert stopped(kernel, "for _ in range(3):\n  %run spin.py").ename == "Cancelled"
    code = "get_ipython().run_cell(open('spin.py').read())\nwhile True: pass"
    assert stopped(kernel, code).ename == "Cancelled"


def test_stop_reaches_hooks_and_widget_callbacks_as_on_a_stock_kernel(kernel):
    kernel.run(f"import ipywidgets\ndef spin(*_): exec({SPIN!r})")
    kernel.run("b = ipywidgets.Button(description='Mine'); b.on_click(spin)")
    kernel.click("Mine")
    kernel.strays.wait_for("began")
    kernel.stop()
    cell = stopped(kernel, "get_ipython().events.register('post_run_cell', spin)")
    assert "KeyboardInterrupt" in cell.traceback
