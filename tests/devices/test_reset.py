"""Resets: what they end, what they report, and that they are complete."""

import atexit
import gc
import importlib.util
import os
import threading

import numpy as np
import psutil
import pytest

import nbcancel
from nbcancel.devices.reset_hooks import reset_hooks
from tests.devices import work
from tests.devices.support import pid_in, run_script, status
from tests.harness.waiting import wait_until


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture(autouse=True)
def no_hooks(monkeypatch):
    monkeypatch.setattr(reset_hooks, "registered", {})


def test_a_reset_replaces_the_workers_and_reports_what_it_cost(session, capsys):
    def hoard():
        return work.Resident(np.ones(200_000_000, np.uint8))

    handle = session.run(hoard, device="cpu")
    session.submit(int, device="cpu").result()
    banner, before = capsys.readouterr().err, status(session)
    assert session.reset_losses() == ["result (it needs a runtime)"]
    report = session.reset_devices()
    assert capsys.readouterr().err == banner
    assert len(before.pids) == 2 and not any(map(psutil.pid_exists, before.pids))
    assert (status(session).state, status(session).residents) == ("ready", ())
    assert report.bytes_freed > 200e6 and report.lost == list(before.residents)
    assert str(report).startswith("Reset cpu. Your variables are kept, except result. Freed ")
    assert f"Not kept: {report.lost[0]} (" in str(report)
    with pytest.raises(nbcancel.DeviceLost, match="cpu was reset"):
        handle.fetch()


def test_a_reset_starts_only_the_unused_devices_that_it_is_told_to(session):
    assert str(session.reset_devices()).startswith("No worker was running.")
    assert session.reset_devices("kernel").devices == []
    assert status(session).state == "not started"
    assert session.reset_devices("cpu", "cpu").devices == ["cpu"]
    assert status(session).state == "ready"


def test_a_reset_cancels_every_kind_of_step_on_the_device_and_no_other(tmp_path):
    def stages():
        try:
            yield
        finally:
            work.mark(tmp_path / "cleaned")

    with nbcancel.Session(grace=0.3) as session:
        staged = session.partial_run(stages, device="cpu")
        staged.send()
        stuck = session.submit(work.hold_gil, tmp_path / "stuck", device="cpu")
        spinning = session.submit(work.spin, tmp_path / "spin", device="cpu")
        pid_in(tmp_path / "stuck")
        mapping = session.submit(lambda: session.map(work.spin, [tmp_path / "map"]))
        pid_in(tmp_path / "map")
        bystander = session.submit(work.wait_for, tmp_path / "go")
        report = session.reset_devices()
        assert {step.state for step in [staged, stuck, spinning]} == {"cancelled"}
        assert isinstance(mapping.exception(), nbcancel.StepCancelled)
        assert len(report.cancelled) == 4 and (tmp_path / "cleaned").exists()
        with pytest.raises(nbcancel.StepCancelled, match="cpu was reset"):
            stuck.result()
        assert bystander.state == "running"


def test_steps_that_race_with_resets_all_end(session):
    outcomes, done = set(), threading.Event()

    def keep_calling():
        while not done.is_set():
            try:
                outcomes.add(session.run(abs, -1, device="cpu"))
            except nbcancel.StepCancelled:
                pass
            except Exception as error:
                outcomes.add(repr(error))

    threads = [threading.Thread(target=keep_calling) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(4):
            assert session.reset_devices("cpu").problems == []
        wait_until(lambda: outcomes)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert outcomes == {1}


def test_an_idle_worker_saves_its_files_and_runs_its_exit_handlers(session, tmp_path):
    def begin():
        atexit.register((tmp_path / "exited").touch)
        work.log = open(tmp_path / "log", "w")  # noqa: SIM115
        work.log.write("buffered")

    session.run(begin, device="cpu")
    session.reset_devices()
    assert (tmp_path / "log").read_text() == "buffered" and (tmp_path / "exited").exists()


def test_hooks_clean_up_and_start_up_and_one_that_fails_stops_nothing(session):
    seen = []

    @nbcancel.on_reset
    def broken():
        session.reset_devices()

    @nbcancel.on_reset
    def library():
        seen.append(session.run(os.getpid, device="cpu"))
        yield
        seen.append(session.run(os.getpid, device="cpu"))

    nbcancel.on_reset(lambda: seen.append("plain"))
    session.on_reset.append(lambda: seen.append("hidden references"))
    old = session.run(os.getpid, device="cpu")
    report = session.reset_devices()
    assert seen == [old, "plain", "hidden references", *status(session).pids]
    assert "broken failed: RuntimeError: a reset hook cannot reset" in str(report)
    with pytest.raises(TypeError, match="needs a function"):
        nbcancel.on_reset("text")


def test_running_a_hooks_cell_again_replaces_the_hook(session):
    namespace = {"__name__": "__main__", "nbcancel": nbcancel, "calls": []}
    for _ in range(2):
        exec("@nbcancel.on_reset\ndef tidy(): calls.append(1)", namespace)
    session.reset_devices()
    assert namespace["calls"] == [1]


def test_a_reset_does_not_wait_for_a_step_that_began_during_it(session, tmp_path):
    started, release = tmp_path / "started", tmp_path / "release"
    late = threading.Thread(
        target=lambda: session.run(work.gate, started, release, device="cpu"), daemon=True
    )

    def begin_late_step():  # the old workers have ended by now
        late.start()
        wait_until(started.exists)

    session.on_reset.append(begin_late_step)
    assert session.reset_devices("cpu").problems == []
    assert late.is_alive()
    release.touch()
    late.join()


def test_fifty_resets_leak_nothing(session):
    me = psutil.Process()

    def use_and_reset():
        session.run(bytes, 1_000_000, device="cpu")
        session.reset_devices()

    def holdings():
        launcher = session.find_device("cpu").launcher
        wait_until(lambda: not launcher.is_importing)
        kinds = [type(item).__name__ for item in gc.get_objects()]
        return {
            "descriptors": me.num_fds(),
            "threads": sum(t.name != "nbcancel-clock" for t in threading.enumerate()),
            "children": len(me.children()),
            "objects": sum(
                map(kinds.count, ["Worker", "LocalProcess", "Launcher", "SocketChannel"])
            ),
        }

    gc.collect()
    gc.freeze()  # each reset collects, which would take long with all that pytest holds
    try:
        use_and_reset()
        first, memory = holdings(), me.memory_info().rss
        for _ in range(50):
            use_and_reset()
        gc.collect()
        wait_until(lambda: all(n <= first[key] for key, n in holdings().items()), f"{first}")
    finally:
        gc.unfreeze()
    assert me.memory_info().rss < memory + 20e6


FRAMEWORKS = {
    "tensorflow": (
        "import tensorflow as tf; tf.config.threading.set_inter_op_parallelism_threads({n})",
        "float(tf.constant(1.0) + 1) and tf.config.threading.get_inter_op_parallelism_threads()",
    ),
    "jax": (
        "import jax; jax.config.update('jax_num_cpu_devices', {n})",
        "float(jax.numpy.ones(1)[0]) and jax.device_count()",
    ),
    "torch": (
        "import torch; torch.set_num_interop_threads({n})",
        "torch.get_num_interop_threads()",
    ),
}


def configure(setting, use):
    namespace = {}
    exec(setting, namespace)
    return eval(use, namespace)


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in FRAMEWORKS])
def test_a_setting_for_before_start_up_can_be_made_again_after_a_reset(session, name):
    setting, use = FRAMEWORKS[name]
    assert session.run(configure, setting.format(n=2), use, device="cpu") == 2
    with pytest.raises(RuntimeError):
        session.run(configure, setting.format(n=3), use, device="cpu")
    assert session.reset_devices().not_reset == []
    assert session.run(configure, setting.format(n=3), use, device="cpu") == 3


@needs("jax")
def test_a_scripts_residents_are_kept(tmp_path):
    out = run_script(
        tmp_path,
        """
        import nbcancel

        class Model:
            def __init__(self):
                import jax
                self.weights = jax.numpy.ones(2)

            def train(self):
                self.weights += RATE
                return self.weights.tolist()

        RATE = 2
        with nbcancel.Session() as session:
            model = session.run(Model, device="cpu")
            report = session.reset_devices()
            print(report.kept, report.lost, model.fetch().weights.tolist())
            print([device.runtimes for device in session.devices if device.runtimes])
            print(session.run(Model.train, model, device="cpu"))
        """,
    )
    assert out == "['result'] [] [1.0, 1.0]\n[]\n[3.0, 3.0]\n"


@needs("jax")
def test_a_runtime_in_the_kernel_is_reported_as_not_reset(tmp_path):
    out = run_script(
        tmp_path,
        """
        import jax, nbcancel
        with nbcancel.Session() as session:
            print(session.reset_devices().not_reset)
            jax.numpy.ones(3)
            print(session.reset_devices())
        """,
    )
    assert out.startswith("[]\n")
    assert "not reset: jax in the kernel" in out.lower()
