"""A restart or a step loses nothing in silence, and hangs on nothing."""

import os
import signal

import pytest

from tests.harness.cgroups import memory_limit
from tests.harness.stuck import FREES_THE_GIL
from tests.variables.state.ways import (
    RESTARTS,
    deep_reset,
    force,
    restart_from_a_thread,
    write_files,
)

GATE = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
SLOW = """
import os, time
def wait(phase):
    if os.path.exists(f'slow {phase}'):
        open('began', 'w').close()
        while os.path.exists(f'slow {phase}'): sum(range(1000))
class Slow:
    def __getstate__(self): wait('packing'); return {'n': 1}
    def __setstate__(self, state): wait('loading'); vars(self).update(state)
"""


def finish_unseen(kernel, code):
    """Have a background step finish after the last cell has ended."""
    kernel.run("%steps\nimport nbcancel")
    kernel.run(f"%%step --background --name unseen\n{GATE}{code}")
    kernel.run(
        "[step] = [step for step in nbcancel.get_session().steps if step.is_background]\n"
        "step.add_done_callback(lambda _: open('finished', 'w').close()); del step"
    )
    (kernel.folder / "go").touch()
    kernel.wait_until((kernel.folder / "finished").exists)


def test_the_deep_reset_button_keeps_a_finished_steps_results(kernel):
    pytest.importorskip("jax")
    kernel.run("import jax.numpy as jnp; jnp.ones(1);")
    finish_unseen(kernel, "result = 7")
    kernel.click("Reset devices")
    kernel.click("Confirm reset")
    kernel.wait_for_widgets("JAX will start afresh")
    assert kernel.value("result") == 7


@pytest.mark.parametrize("way", RESTARTS)
def test_a_restart_keeps_the_results_of_a_step_that_has_just_finished(kernel, way):
    if way == "snapshot":
        pytest.importorskip("polars")
        kernel.run("import polars as pl; pl.DataFrame({'a': [1]}).lazy().sort('a').collect()")
    kernel.run(f"%config NbCancel.snapshot = {'off' if way == 'thread' else 'auto'!r}")
    finish_unseen(kernel, "result = 7")
    if way == "deep":
        deep_reset(kernel)
    else:
        stuck = "sum(range(10**12))" if way == "snapshot" else FREES_THE_GIL
        force(kernel, stuck)
    assert kernel.value("result") == 7


def test_the_reset_button_asks_before_it_loses_a_finished_steps_resident(kernel):
    finish_unseen(kernel, "rows = (n for n in range(3))")
    kernel.click("Reset devices")
    kernel.wait_for_widgets("would lose: rows")


def test_a_setup_cell_that_ran_twice_leaves_later_values_alone(kernel):
    for _ in range(2):
        kernel.run("%%step --setup\nimport decimal; batch = 32; decimal.getcontext().prec = 32")
    kernel.run("batch = 64; decimal.getcontext().prec = 64")
    kernel.run("%reset_devices")
    assert kernel.value("batch, decimal.getcontext().prec") == (64, 64)
    assert kernel.run("%%step\nbatch, decimal.getcontext().prec").result == "(64, 64)"


@pytest.mark.parametrize(
    "texts", ["[str(n).zfill(1000) for n in range(550_000)]", "'x' * 550_000_000"]
)
def test_texts_that_do_not_fit_twice_are_refused_by_name(start_kernel, texts):
    kernel = start_kernel()
    with memory_limit(kernel.pid, 2**30):
        kernel.run(f"texts = {texts}; size = len(texts)")
        step = kernel.attempt("%%step\nlen(texts)")
        assert (step.ename, "'texts'" in step.evalue) == ("MemoryError", True)
        reset = kernel.attempt("%reset_devices --deep --yes")
        assert "not enough memory to save texts" in reset.stderr
        forced = abandon(kernel, "import json; len(texts)")
        assert "Could not be saved from it: texts" in forced.stderr
        assert kernel.value("len(texts) == size")
        kernel.close()


def abandon(kernel, before):
    cell = kernel.start_stuck(f"{before}\nsum(range(10**12))", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    assert "was stuck in native code" in cell.wait().stdout
    return cell


def test_salvage_has_the_cells_imports_and_lists_what_timed_out(kernel):
    kernel.run(f"{SLOW}\nslow = Slow()")
    (kernel.folder / "slow packing").touch()
    cell = abandon(kernel, "import xml.dom.minidom, wave as sound; slow.n = 2")
    assert "Could not be saved from it: slow" in cell.stderr
    (kernel.folder / "slow packing").unlink()
    kernel.run("%take xml sound")
    assert kernel.value("xml.dom.minidom.__name__, sound.__name__") == ("xml.dom.minidom", "wave")


@pytest.mark.parametrize("restart", [deep_reset, restart_from_a_thread])
def test_a_restart_in_a_deleted_folder(kernel, restart):
    kernel.run(
        "import os, numpy; kept = 1; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')"
    )
    restart(kernel)
    assert kernel.value("kept, numpy.__name__") == (1, "numpy")
    assert kernel.attempt("open('file', 'w')").ename == "FileNotFoundError"


def test_shared_memory_and_proxies_survive_a_deep_reset(kernel):
    kernel.run(
        "import multiprocessing; from multiprocessing.shared_memory import SharedMemory\n"
        "block = SharedMemory(create=True, size=1); block.buf[0] = 7\n"
        "shared = multiprocessing.Manager().dict(a=1)"
    )
    assert kernel.run("%reset_devices --deep", allow_stdin=False).stderr == ""
    kernel.run("again = SharedMemory(block.name)")
    assert kernel.value("block.buf[0], again.buf[0], shared['a']") == (7, 7, 1)
    kernel.run("block.unlink()")


def test_a_deep_reset_asks_before_it_loses_what_would_not_load(kernel):
    write_files(kernel.folder, {"site-packages/vendor.py": "class Thing: pass"})
    kernel.run(
        "import ctypes, os, sys; sys.path.append('site-packages'); from vendor import Thing\n"
        "class Crashes:\n    def __reduce__(self): return ctypes.string_at, (0,)\n"
        "class Cleans:\n    def __del__(self): open('finalized', 'w').close()\n"
        "thing, crashes, cleans = Thing(), Crashes(), Cleans()\n"
        "os.remove('site-packages/vendor.py')"
    )
    asked = kernel.attempt("%reset_devices --deep", allow_stdin=False).stdout
    assert "thing (ModuleNotFoundError" in asked
    assert "crashes (loading it crashes Python)" in asked
    assert kernel.value("type(thing).__name__") == "Thing"
    kernel.answers.append("y")
    kernel.run("%reset_devices --deep")
    assert kernel.value("type(cleans).__name__, os.path.exists('finalized')") == ("Cleans", False)


def stop_in(kernel, phase, code):
    (kernel.folder / f"slow {phase}").touch()
    cell = kernel.start(code, stop_on_error=False)
    kernel.wait_until((kernel.folder / "began").exists)
    if "timeout" not in code:
        kernel.stop()
    assert cell.wait().ename == ("DeadlineExceeded" if "timeout" in code else "Cancelled")
    (kernel.folder / f"slow {phase}").unlink()
    return cell


@pytest.mark.parametrize("flags", ["", "--timeout 5s"])
@pytest.mark.parametrize("phase", ["packing", "loading"])
def test_a_slow_result_is_stopped_and_stays_in_the_worker(kernel, phase, flags):
    kernel.run(SLOW)
    kernel.run("%%step\npass")
    stop_in(kernel, phase, f"%%step {flags}\nslow = Slow(); quick = 1")
    assert kernel.value("quick, type(slow).__name__") == (1, "Handle")
    assert kernel.run("%%step\ntype(slow).__name__").result == "'Slow'"


@pytest.mark.parametrize("first_line", ["", "%%timeout 5s\n"])
def test_the_packing_of_a_deep_reset_is_stopped(kernel, first_line):
    kernel.run(f"{SLOW}\nslow = Slow(); rows = (n for n in [1])")
    stop_in(kernel, "packing", f"{first_line}%reset_devices --deep --yes")
    assert kernel.value("next(rows)") == 1


@pytest.mark.parametrize("first_line", ["", "%%timeout 15s\n"])
def test_the_loading_of_a_deep_reset_is_stopped_and_costs_no_value(kernel, first_line):
    kernel.run(f"{SLOW}\nslow = Slow(); later = [1]")
    cell = stop_in(kernel, "loading", f"{first_line}%reset_devices --deep --yes\nran = True")
    assert "slow (loading it was stopped" in cell.stderr
    assert kernel.value("later, 'ran' in dir(), slow.n") == ([1], False, 1)


def test_the_loading_of_a_background_steps_results_is_stopped(kernel):
    kernel.run(SLOW)
    finish_unseen(kernel, "slow = Slow()")
    assert "did not arrive" in stop_in(kernel, "loading", "ran = True").stderr
    assert kernel.value("'ran' in dir()") is False


def test_only_the_kernel_runs_the_users_signal_handler(kernel):
    kernel.run(
        "import os, signal, time; epoch = 0\n"
        "def save(*_): open('saved', 'a').write(f'{epoch} ')\n"
        "signal.signal(signal.SIGTERM, save)"
    )
    current = kernel.process()
    cell = kernel.start_stuck("epoch = 99\nsum(range(10**12))", stop_on_error=False)
    for process in current.children():
        if process.cmdline() == current.cmdline():
            os.kill(process.pid, signal.SIGTERM)
            break
    else:
        pytest.fail("there is no snapshot")
    kernel.stop()
    kernel.stop_again()
    assert "as they were before it" in cell.wait().stdout
    deep_reset(kernel)
    kernel.run("epoch = 5; signal.raise_signal(signal.SIGTERM)")
    assert (kernel.folder / "saved").read_text() == "5 "


def test_a_workers_copy_does_not_run_the_users_finalizer(kernel):
    kernel.run(
        "import gc, nbcancel\nclass Folder:\n"
        "    def __del__(self): open('removed', 'a').write('x')\n"
        "sent = Folder()"
    )
    kernel.run("%%step\nsent; made = Folder()")
    kernel.run("nbcancel.get_session().run(id, sent, device='cpu')")
    kernel.run("%%step\ngc.collect()")
    assert not (kernel.folder / "removed").exists()
    kernel.run("del sent, made; gc.collect()")
    assert (kernel.folder / "removed").read_text() == "xx"


@pytest.mark.parametrize("way_out", ["%config NbCancel.timeout = 0", "%unload_ext nbcancel"])
def test_a_tiny_default_timeout_locks_nobody_out(kernel, way_out):
    kernel.run("import time\n%config NbCancel.timeout = '1ms'")
    assert kernel.attempt("time.sleep(5)").ename == "DeadlineExceeded"
    assert kernel.attempt("%config NbCancel.grace = 1\ntime.sleep(5)").ename == "DeadlineExceeded"
    kernel.run("%%timeout 0\ntime.sleep(0.05)")
    kernel.run(f"{way_out}\ntime.sleep(0.05)")
    kernel.run("time.sleep(0.05)")
