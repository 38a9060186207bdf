"""The public adapter API, through the examples of docs/adapters.md."""

import os
import subprocess
import sys
import threading
import tomllib
import types

import pytest

import nbcancel
from nbcancel.adapters import registry
from tests.harness.docs import examples
from tests.harness.waiting import wait_until

LIBRARY, ADAPTER, USE, BLOCKING = examples("adapters.md")


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(registry.registry, "_registered", [])
    monkeypatch.setattr(registry.registry, "_warned", set())


def run_script(folder, code):
    (folder / "jobs.py").write_text(LIBRARY)
    (folder / "jobs_nbcancel.py").write_text(ADAPTER)
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_the_example_through_its_entry_point_and_a_broken_one_beside_it(tmp_path):
    declared = tomllib.loads(examples("adapters.md", "toml")[0])
    [(group, entries)] = declared["project"]["entry-points"].items()
    metadata = tmp_path / "jobs-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: jobs\nVersion: 1\n")
    lines = [f"[{group}]", "broken = missing:Adapter", f"jobs = {entries['jobs']}"]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    done = run_script(tmp_path, USE)
    assert done.stdout == "aborted: True\n"
    assert "cannot load the adapter 'broken'" in done.stderr


def test_the_example_is_installed_on_import_and_removed_on_close(tmp_path):
    done = run_script(
        tmp_path,
        "import sys, nbcancel, jobs_nbcancel\n"
        "nbcancel.register_adapter(jobs_nbcancel.JobsAdapter)\n"
        "with nbcancel.Session() as session:\n"
        "    assert 'jobs' not in sys.modules\n"
        "    import jobs\n"
        "    assert not session.run(jobs.submit, 'kept').aborted.is_set()\n"
        "    assert hasattr(jobs.submit, '__wrapped__')\n"
        "assert not hasattr(jobs.submit, '__wrapped__')\n" + USE,
    )
    assert done.stdout == "aborted: True\n", done.stderr


def test_the_example_of_a_blocking_call(session):
    names = {"nbcancel": nbcancel}
    exec(BLOCKING, names)
    lock, entered = threading.Lock(), threading.Event()
    lock.acquire()

    def run(query):
        entered.set()
        lock.acquire()  # which nothing but the library's own interrupt wakes on this thread
        raise OSError("interrupted")

    connection = types.SimpleNamespace(run=run, interrupt=lock.release)
    step = session.submit(names["run_cancellably"], connection, "select *")
    entered.wait()
    step.cancel()
    wait_until(step.done)
    assert step.state == "cancelled" and not any("left behind" in note for note in step.notes)


def test_unowned_work_is_spared_without_a_word(session):
    stop, helpers = threading.Event(), []

    def work():
        with nbcancel.Adapter.unowned():
            assert nbcancel.Adapter.owner() is None
            helpers.extend([threading.Thread(target=stop.wait), subprocess.Popen(["sleep", "600"])])
            helpers[0].start()
        nbcancel.Adapter.owner().start_cancel()
        stop.wait()

    with pytest.raises(nbcancel.StepCancelled):
        session.run(work)
    assert helpers[0].is_alive() and helpers[1].poll() is None
    assert session.steps[-1].notes == []
    stop.set()
    helpers[1].kill()
    helpers[1].wait()


def test_an_adapter_that_fails_warns_and_leaves_no_hook(session):
    target = types.SimpleNamespace(known=1)

    class Outdated(nbcancel.Adapter):
        module = "json"

        def install(self):
            self.patch(target, "known", 2)
            self.patch(target, "renamed", 3)

    with pytest.warns(RuntimeWarning, match="Stop cannot reach into json.*'renamed'"):
        nbcancel.register_adapter(Outdated)
    assert target.known == 1


def test_the_log_names_a_failed_adapter_but_not_its_message(session, tmp_path, monkeypatch):
    class Failing(nbcancel.Adapter):
        module = "json"

        def install(self):
            raise ValueError("a secret")

    monkeypatch.setenv("NBCANCEL_LOG", str(tmp_path / "log"))
    with pytest.warns(RuntimeWarning, match="a secret"):
        nbcancel.register_adapter(Failing)
    log = (tmp_path / "log").read_text()
    assert "Stop cannot reach into json: ValueError" in log and "secret" not in log


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"must be an nbcancel\.Adapter"):
        nbcancel.register_adapter(print)
    with pytest.raises(TypeError, match="module must name the library"):
        nbcancel.register_adapter(nbcancel.Adapter)
    with pytest.raises(TypeError, match="needs a callable"):
        nbcancel.Adapter.on_cancel(None)
