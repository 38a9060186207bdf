"""Residents that a reset saves: how they come back, and what is said of those that do not."""

import pytest

from tests.harness.cgroups import memory_limit
from tests.harness.recoveries import needs, recover
from tests.harness.stuck import SEGFAULTS, crash

#: A ``Held`` stays in its worker as the kernel refuses to load it, which needs no framework.
#: It runs the code in the file "on-save" or "on-load", if it is ``touchy`` and there is one.
SETUP = """
import os, sys, time, nbcancel, numpy as np
session = nbcancel.get_session()

class Held:
    rate = 1
    touchy = False
    def __init__(self, **parts):
        vars(self).update(parts, count=0)
    def obey(self, name):
        import os, runpy
        if self.touchy and os.path.exists(name):
            runpy.run_path(name)
    def __getstate__(self):
        self.obey("on-save")
        return vars(self)
    def __setstate__(self, state):
        import sys
        if "ipykernel" in sys.modules:
            raise OSError("not in the kernel")
        vars(self).update(state)
        self.obey("on-load")
    def step(self):
        self.count += self.rate
        return self.count

def cpu():
    return next(device for device in session.devices if device.name == "cpu")
"""
SPINS = "open('began', 'w').close()\nwhile True: pass"
HOLDS_THE_GIL = "open('began', 'w').close(); sum(range(10**13))"
CRASHES = "import ctypes; ctypes.string_at(0)"
#: The kernel cannot refuse what a background step sends, so there the worker must keep it.
STAYS = "from nbcancel.variables import HoldsRuntime; raise HoldsRuntime('it stays')"
SHARING = "w = np.zeros(4); options = {'step': 1}"
TRAINER = "%%step\nt = Held(tail=w[1:], options=options)"
TRAIN = "%%step\nt.tail += t.options['step'] * t.rate; t.options['seen'] = t.step()"


@pytest.fixture
def notebook(notebook):
    notebook.run(SETUP)
    yield notebook
    for name in ("on-save", "on-load", "began", "go"):
        (notebook.folder / name).unlink(missing_ok=True)


def step(kernel, code):
    return kernel.run(f"%%step\n{code}").result


def reset(kernel):
    return kernel.run("%reset_devices").text


def wait_until_begun(kernel):
    kernel.wait_until((kernel.folder / "began").exists, "the value's code to begin")


def test_a_reset_keeps_what_it_can_and_names_the_rest_beforehand(notebook):
    step(notebook, "a = Held(log=[]); b = Held(log=a.log, a=a); g = (n for n in [1])")
    notebook.run("box = {'b': b}; del b")
    step(notebook, "a.step()")
    lost = "g (cannot pickle 'generator' object)"
    assert notebook.value("session.reset_losses()") == [lost]
    report = reset(notebook)
    assert "and loaded when next used: a, b." in report
    assert f"Not kept: {lost}." in report
    assert "used: a, b." in reset(notebook)
    assert notebook.value("cpu().residents") == ("a (saved)", "b (saved)")
    assert step(notebook, "b = box['b']; a.step(), b.a is a, b.log is a.log") == "(2, True, True)"
    assert notebook.value("b is box['b'], cpu().residents") == (True, ("a", "b"))
    error = notebook.attempt("%%step\nnext(g)")
    assert error.ename == "DeviceLost" and "generator" in error.evalue


def test_calls_maps_and_background_steps_get_the_real_value(notebook):
    step(notebook, "a = Held()")
    reset(notebook)
    assert notebook.value("session.run(Held.step, a, device='cpu')") == 1
    reset(notebook)
    # A map's items run in any order.
    assert sorted(notebook.value("session.map(lambda _: a.step(), range(3))")) == [2, 3, 4]
    reset(notebook)
    notebook.run("%%step --background\nn = a.step()")
    notebook.run("%wait")
    assert notebook.value("n") == 5


def test_the_residents_of_several_workers_meet_in_one(notebook):
    step(notebook, "a = Held()")
    (notebook.folder / "on-save").write_text(STAYS)
    # Its reply is applied only after the reset, so its handle is made for a worker that is gone.
    notebook.run(
        "get_ipython().run_cell_magic('step', '--background', 'b = Held(touchy=True)')\n"
        "session.steps[-1].result(); os.remove('on-save'); kept = session.reset_devices().kept"
    )
    assert sorted(notebook.value("kept")) == ["a", "b"]
    step(notebook, "a.step(); b.step()")
    assert step(notebook, "a.count, b.count") == "(1, 1)"


def test_the_last_handle_frees_the_saved_bytes(notebook):
    step(notebook, "a = Held(data=np.ones(60_000_000, np.uint8))")
    reset(notebook)
    before = notebook.process().memory_info().rss
    notebook.run("del a")
    assert notebook.value("cpu().residents") == ()
    assert notebook.process().memory_info().rss < before - 50e6


def test_what_a_resident_shares_with_the_notebook_stays_shared(notebook):
    notebook.run(SHARING)
    notebook.run(TRAINER)
    notebook.run("w[1] = 10")
    reset(notebook)
    notebook.run("options['step'] = 2; Held.rate = 3")
    notebook.run(TRAIN)
    assert notebook.value("w.tolist(), options") == ([0, 16, 6, 6], {"step": 2, "seen": 3})


def test_a_setup_cells_value_is_saved_only_for_another_name(kernel):
    kernel.run(SETUP)
    made = "a, b = Held(touchy=True), Held(touchy=True)"
    kernel.run(f"%%step --setup\nwith open('on-save', 'w') as f: f.write({STAYS!r})\ndel f; {made}")
    (kernel.folder / "on-save").unlink()
    step(kernel, "a.step(); old = b; old.step()")
    assert kernel.value("session.reset_losses()") == ["a (its --setup cell makes it again)"]
    reset(kernel)
    assert step(kernel, "a.count, b.count, old.count") == "(0, 0, 1)"


def test_a_busy_worker_is_judged_by_what_is_known(notebook):
    step(notebook, "a = Held(); g = (n for n in [1])")
    notebook.run(f"%%step --background\na.step()\n{SPINS}")
    wait_until_begun(notebook)
    at_risk, lost = notebook.value("session.reset_losses()")
    assert at_risk == "a (only if the work in its worker has to be forced)"
    assert notebook.value("len(session.stop_device_steps()), session.reset_losses()") == (1, [lost])
    reset(notebook)
    assert step(notebook, "a.count") == "1"


@pytest.fixture
def short_limits(notebook):
    notebook.run(
        "from nbcancel.devices.client import saving\n"
        "limits = saving.VALUE_SECONDS, saving.MARGIN_SECONDS\n"
        "saving.VALUE_SECONDS, saving.MARGIN_SECONDS = 1, 2"
    )
    yield
    notebook.run("saving.VALUE_SECONDS, saving.MARGIN_SECONDS = limits")


@pytest.mark.parametrize(
    "code, lost",
    [
        (SPINS, "bad (saving it did not end)."),
        (HOLDS_THE_GIL, "bad (its worker did not answer while it read bad), good (its worker"),
        (CRASHES, "bad (its worker was killed by SIGSEGV while it read bad), good (its worker"),
    ],
    ids=["python", "native", "crash"],
)
def test_a_reset_ends_whatever_saving_a_value_does(notebook, short_limits, code, lost):
    step(notebook, "bad = Held(touchy=True); good = Held()")
    (notebook.folder / "on-save").write_text(code)
    assert f"Not kept: {lost}" in reset(notebook)
    assert notebook.attempt("%%step\nbad.step()").ename == "DeviceLost"
    assert notebook.attempt("%%step\ngood.step()").ename == (
        None if code is SPINS else "DeviceLost"
    )


def test_a_stop_costs_the_value_that_is_being_saved(notebook):
    step(notebook, "bad = Held(touchy=True); good = Held()")
    (notebook.folder / "on-save").write_text(SPINS)
    cell = notebook.start("%reset_devices")
    wait_until_begun(notebook)
    notebook.stop()
    assert "Not kept: bad (saving it was stopped)." in cell.wait().text
    assert step(notebook, "good.step()") == "1"


@pytest.mark.parametrize(
    "code, error",
    [(HOLDS_THE_GIL, "Cancelled"), (CRASHES, "DeviceLost"), ("1 / 0", "UnpicklingError")],
    ids=["force", "crash", "error"],
)
def test_a_failure_to_load_leaves_the_value_saved(notebook, code, error):
    step(notebook, "a = Held(touchy=True); a.step()")
    reset(notebook)
    (notebook.folder / "on-load").write_text(code)
    cell = notebook.start("%%step\na.step()")
    if code is HOLDS_THE_GIL:
        wait_until_begun(notebook)
        notebook.stop()
        notebook.stop_again()
    assert cell.wait().ename == error
    (notebook.folder / "on-load").unlink()
    assert step(notebook, "a.step()") == "2"


def test_a_rollback_of_the_cell_that_loads_a_value_leaves_it_saved(notebook):
    step(notebook, "a = Held(); a.step()")
    reset(notebook)
    crash(notebook, f"session.run(Held.step, a, device='cpu')\n{SEGFAULTS}")
    assert step(notebook, "a.step()") == "2"


def test_a_rollback_keeps_what_a_background_step_has_done_to_a_value_that_it_loaded(notebook):
    step(notebook, "a = Held(touchy=True)")
    reset(notebook)
    (notebook.folder / "on-load").write_text("import os\nwhile not os.path.exists('go'): pass")
    notebook.run("job = session.submit(Held.step, a, device='cpu')")
    crash(notebook, f"open('go', 'w').close(); job.result()\n{SEGFAULTS}")
    assert step(notebook, "a.step()") == "2"


def test_a_value_that_the_kernel_has_no_room_for_is_named(kernel):
    kernel.run(SETUP)
    kernel.run("%%step\nbig, small = Held(), Held()")
    with memory_limit(kernel.pid, 500 << 20):
        try:
            step(kernel, "big.data = np.ones(250_000_000, np.uint8)")
            lost = "big (there is not enough memory to keep it)"
            assert kernel.value("session.reset_losses()") == [lost]
            assert f"Not kept: {lost}." in reset(kernel)
            assert step(kernel, "small.step()") == "1"
        finally:
            kernel.close()


def test_a_full_reset_keeps_residents_and_their_links_and_names_the_rest(kernel):
    kernel.run(f"{SETUP}\n{SHARING}; del session")
    kernel.run(TRAINER)
    step(kernel, "box = {'g': (n for n in [1]), 't': t, 'n': 1}")
    asked = kernel.attempt("%reset_devices --deep", allow_stdin=False).stdout
    assert "would lose: box (cannot pickle 'generator' object)." in asked
    assert "saved" not in kernel.value("str(nbcancel.get_session().devices)")
    assert step(kernel, "t.step(), next(box['g'])") == "(1, 1)"
    kernel.run("w[1] = 10; options['step'] = 2")
    assert "generator" in recover(kernel, "deep").says_of("box")
    assert kernel.value("box['n'], box['t'] is t") == (1, True)
    assert kernel.attempt("box['g'].fetch()").ename == "DeviceLost"
    kernel.run("Held.rate = 3")
    kernel.run(TRAIN)
    assert kernel.value("w.tolist(), options") == ([0, 16, 6, 6], {"step": 2, "seen": 4})


def test_a_forced_restart_keeps_the_saved_residents_and_names_the_live_ones(kernel):
    kernel.run(f"{SETUP}\ndel session")
    step(kernel, "saved = Held(); saved.step()")
    reset(kernel)
    step(kernel, "live = [Held(), 1]")
    recovered = recover(kernel, "move")
    assert "worker" in recovered.says_of("live") and not recovered.says_of("saved")
    assert kernel.attempt("%%step\nlive[0].step()").ename == "DeviceLost"
    assert step(kernel, "saved.step()") == "2"


@needs("jax")
def test_no_runtime_starts_until_a_saved_value_is_used(notebook):
    training = (
        "import jax\n"
        "jax.config.update('jax_num_cpu_devices', {})\n"
        "def loss_of(): return weights.sum()\n"
        "weights = jax.numpy.arange(3.0)\n"
        "for _ in range(2): loss = loss_of()\n"
        "float(loss), jax.device_count()"
    )
    step(notebook, training.format(2))
    step(
        notebook, "key = jax.random.key(1); draw = jax.jit(lambda k: jax.random.normal(k) * scale)"
    )
    notebook.run("scale = 2")
    drawn = step(notebook, "float(draw(key))")
    reset(notebook)
    notebook.run("weights.fetch()[0] = 7")
    assert notebook.value("weights.fetch().tolist()") == [0, 1, 2]
    assert notebook.value("[device.runtimes for device in session.devices]") == [(), ()]
    assert step(notebook, training.format(3)) == "(3.0, 3)"
    assert step(notebook, "float(draw(key))") == drawn
