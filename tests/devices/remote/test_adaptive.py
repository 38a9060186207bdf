"""Clusters that scale themselves, with Dask's own ``Adaptive``."""

import asyncio
import os
import subprocess
import sys
import textwrap

import pytest

from nbcancel.devices.remote.kernel import growing, waits
from tests.devices import work
from tests.devices.remote.clusters import ROOT, ScalableCluster
from tests.devices.support import pid_in, status
from tests.harness.waiting import is_alive, wait_until, wait_until_gone
from tests.variables.handles import test_saved

distributed = pytest.importorskip("distributed")

PLUGIN = "next(p for name, p in s.plugins.items() if name.startswith('nbcancel'))"


class Adapting:
    """A cluster, and a client that looks at its scheduler."""

    def __init__(self, cluster, client):
        self.client, self.address, self.queue = client, cluster.address, cluster.folder / "queue"

    def ask(self, code):
        """The value of an expression, in which ``s`` is the scheduler."""
        return self.client.run_on_scheduler(
            lambda dask_scheduler: eval(code, {"s": dask_scheduler})
        )

    def adapt(self, maximum):
        self.ask(f"bool(s.cluster.adapt(maximum={maximum}, interval='50ms', wait_count=2))")

    def wait_for(self, code):
        async def poll(dask_scheduler):
            while not eval(code, {"s": dask_scheduler}):
                await asyncio.sleep(0.02)

        self.client.run_on_scheduler(poll)

    def wait_for_workers(self, count):
        self.wait_for(f"len(s.workers) == len(s.cluster.workers) == {count}")

    def is_idle(self):
        """For the scheduler's own timeout, and for Dask Gateway's, which has the second test."""
        own = "(s.check_idle(), s.check_idle(), s.check_idle())[-1] is not None"
        gateways = "not (any(w.processing for w in s.workers.values()) or s.unrunnable)"
        return self.ask(f"{own}, {gateways}")


@pytest.fixture(scope="module")
def module_adapting():
    with ScalableCluster(workers=0) as cluster:
        with distributed.Client(cluster.address, set_as_default=False) as client:
            yield Adapting(cluster, client)
        assert "<nbcancel" not in cluster.log()


@pytest.fixture
def adapting(module_adapting):
    """It has no worker, and may grow to one. A test must leave nothing on its scheduler."""
    module_adapting.adapt(maximum=1)
    yield module_adapting
    module_adapting.queue.unlink(missing_ok=True)
    module_adapting.wait_for("not s.tasks and s.handlers['adaptive_target'].__self__ is s")
    assert module_adapting.ask("s.adaptive_target.__self__ is s")
    module_adapting.wait_for_workers(0)


@pytest.fixture
def remote(adapting, session):
    session.connect(adapting.address)
    return session


def test_steps_and_residents_keep_their_workers_and_no_other(adapting, remote, tmp_path, capsys):
    adapting.ask("bool(s.cluster.adapt(minimum=3))")
    wait_until(lambda: "cluster:2" in [device.name for device in remote.devices])
    handle = remote.run(work.Resident, device="cluster:0")
    step = remote.submit(work.gate, tmp_path / "began", tmp_path / "go", device="cluster:1")
    pid = pid_in(tmp_path / "began")
    remote.run(int, device="cluster:2")
    adapting.adapt(maximum=3)
    adapting.wait_for_workers(2)
    assert adapting.ask("s.workers_to_close(target=0)") == []
    assert adapting.is_idle() == (False, False)
    assert adapting.client.gather(adapting.client.map(abs, [-1, -2], pure=False)) == [1, 2]
    (tmp_path / "go").touch()
    assert step.result() == pid
    adapting.wait_for_workers(1)
    assert adapting.is_idle() == (False, False)
    assert remote.run(next, handle, device="cluster") == 0
    assert capsys.readouterr().err.count("cluster:0 keeps a Dask worker running for") == 1
    del handle
    adapting.wait_for_workers(0)
    adapting.wait_for("not s.tasks")
    assert adapting.is_idle() == (True, True)
    wait_until(lambda: status(remote, "cluster").state == "no worker")
    assert remote.reset_devices("cluster").problems == []
    assert not adapting.ask("s.cluster.worker_spec")
    assert remote.run(abs, -1, device="cluster:1") == 1


def test_a_notebook_goes_on_after_its_cluster_has_scaled_to_nothing(adapting, kernel):
    kernel.run(f"{test_saved.SETUP}\ndel session\n%devices connect {adapting.address}")
    adapting.queue.touch()
    cell = kernel.start("%%step --device cluster\nran = True", stop_on_error=False)
    adapting.wait_for("s.cluster.worker_spec")
    kernel.stop()
    assert "waits for one to join" in str(cell.wait().displays)
    assert not kernel.value("'ran' in globals()")
    adapting.queue.unlink()
    kernel.run("%%step --device cluster --setup\nimport sys; sys.prepared = 6")
    kernel.run("%%step --device cluster\nseven = 7")
    kernel.run("%%step --device cluster\nheld = Held(); held.step()")
    assert "next used: held." in kernel.run("%reset_devices cluster").stdout
    adapting.wait_for_workers(0)
    cell = kernel.run("%%step --device cluster\nsys.prepared * seven, held.step()")
    assert cell.result == "(42, 2)" and "lost" not in cell.text and "except" not in cell.text
    kernel.run("%devices disconnect cluster")


def test_a_worker_in_a_queue_is_waited_for_and_the_step_says_so(adapting, remote, monkeypatch):
    wait_until(lambda: remote.find_device("cluster").cluster.connection.is_adaptive)
    monkeypatch.setattr(waits, "JOIN_SECONDS", 0.2)
    adapting.queue.touch()
    step = remote.submit(abs, -1, device="cluster")
    wait_until(lambda: len(step.notes) > 2 or step.done())
    assert "has waited" in step.notes[2] and adapting.is_idle() == (False, False)
    adapting.queue.unlink()
    assert step.result() == 1


@pytest.mark.parametrize("kind", ["map", "background"])
def test_waiting_work_spreads_over_new_workers(adapting, remote, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(growing, "SHARE_SECONDS", 600)
    adapting.adapt(maximum=2)
    meetings = [(tmp_path / "a", tmp_path / "b"), (tmp_path / "b", tmp_path / "a")]
    if kind == "map":
        remote.map(lambda files: work.gate(*files), meetings, device="cluster")
    else:
        for step in [remote.submit(work.gate, *files, device="cluster") for files in meetings]:
            step.result()
    assert len({worker.site for worker in remote.find_device("cluster").pool.workers}) == 2


def test_background_steps_share_a_worker_if_no_other_comes(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "SHARE_SECONDS", 0.1)
    meetings = [(tmp_path / "a", tmp_path / "b"), (tmp_path / "b", tmp_path / "a")]
    steps = [remote.submit(work.gate, *files, device="cluster") for files in meetings]
    assert len({step.result() for step in steps}) == 2


def test_a_step_that_meets_a_scale_down_runs_once_elsewhere(adapting, remote, tmp_path):
    async def retire_too_late(dask_scheduler):
        while now := dask_scheduler.workers_to_close():
            chosen = now
            (tmp_path / "chosen").touch()
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)  # the choice takes a while to come back, as through a gateway
        await dask_scheduler.retire_workers(chosen, close_workers=True)
        await dask_scheduler.cluster.scale_down(list(dask_scheduler.cluster.workers))
        dask_scheduler.cluster.adapt(maximum=1, interval="50ms")

    def count():
        with open(tmp_path / "runs", "a") as file:
            file.write("run")
        return os.getpid()

    adapting.ask("bool(s.cluster.adapt(minimum=1))")
    first = remote.run(os.getpid, device="cluster")
    adapting.wait_for("not s.tasks")
    adapting.ask("s.cluster.adapt(minimum=1).stop()")
    adapting.client.run_on_scheduler(retire_too_late, wait=False)
    work.wait_for(tmp_path / "chosen")
    assert remote.run(count, device="cluster") != first
    assert (tmp_path / "runs").read_text() == "run"


def test_a_killed_client_holds_its_worker_for_a_bounded_time(adapting, tmp_path):
    code = f"""
        import nbcancel
        from nbcancel.devices.remote.kernel import connection
        from tests.devices import work

        connection.RELAYED_BY_A_THREAD = "tcp://"
        session = nbcancel.Session()
        for name, keep_alive in [("never", 0), ("soon", 2)]:
            session.connect({adapting.address!r}, name, keep_alive)
            step = session.submit(work.block_in_c, {str(tmp_path)!r} + "/" + name, device=name)
        step.result()
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT) as client:
        try:
            never, soon = pid_in(tmp_path / "never"), pid_in(tmp_path / "soon")
        finally:
            client.kill()
    wait_until_gone(soon)
    assert is_alive(never) and adapting.is_idle() == (False, False)
    lease = f"next(each for each in {PLUGIN}.leases.values() if not each.keep_alive)"
    adapting.ask(f"setattr({lease}, '_heard_at', {lease}._heard_at - 3600)")
    adapting.wait_for_workers(0)
    adapting.wait_for("not s.tasks")
    adapting.ask(f"bool({PLUGIN}.begin({lease}.end()))")


def test_the_workers_of_one_batch_job_stay_together(adapting, remote):
    async def start_jobs(dask_scheduler):
        cluster, spec = dask_scheduler.cluster, dask_scheduler.cluster.new_spec
        cluster.adapt().stop()
        cluster.worker_spec.update(dict.fromkeys(["job-1-0", "job-1-1", "job-2-0"], spec))
        await cluster

    adapting.client.run_on_scheduler(start_jobs)
    wait_until(lambda: "cluster:2" in [device.name for device in remote.devices])
    names = {remote.find_device(f"cluster:{n}").site.name: f"cluster:{n}" for n in range(3)}
    handle = remote.run(work.Resident, device=names["job-1-0"])
    assert list(adapting.ask("s.workers_to_close(attribute='name')")) == ["job-2-0"]
    del handle
    adapting.adapt(maximum=1)
