"""Clusters that change: workers that join, die or do not fit, and schedulers that go."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest

import nbcancel
from nbcancel.devices.remote.kernel import waits
from tests.devices import work
from tests.devices.remote.clusters import Cluster
from tests.devices.support import pid_in, status
from tests.harness.waiting import wait_until, wait_until_gone

pytest.importorskip("distributed")


def count_and_block(path):
    with open(f"{path}.runs", "a") as file:
        file.write("run")
    work.block_in_c(path)


def test_workers_join_and_die(session, tmp_path, monkeypatch):
    with Cluster(workers=0) as cluster:
        session.connect(cluster.address)
        with monkeypatch.context() as patch:
            patch.setattr(waits, "JOIN_SECONDS", 0.2)
            for use in (session.run, lambda fn, device: session.map(fn, [1], device=device)):
                began = time.monotonic()
                with pytest.raises(nbcancel.DeviceLost, match="no Dask worker has joined") as error:
                    use(int, device="cluster")
                number, unit = re.search(r"in ([\d.]+) (m?s)$", str(error.value)).groups()
                said = float(number) / (1000 if unit == "ms" else 1)
                assert 0.2 < said < time.monotonic() - began
            for step in [session.submit(int, device="cluster") for _ in range(3)]:
                assert "no Dask worker has joined" in str(step.exception())
        early = session.submit(count_and_block, tmp_path / "early", device="cluster")
        assert "waits for one to join" in early.notes[0]
        cluster.add_worker()
        pid = pid_in(tmp_path / "early")
        handle = session.run(work.Resident, device="cluster:0")
        cluster.add_worker()
        wait_until(lambda: "cluster:1" in [each.name for each in session.devices])
        other = session.submit(work.gate, tmp_path / "other", tmp_path / "go", device="cluster")
        queued = session.submit(os.getpid, device="cluster")
        assert cluster.worker_above(pid_in(tmp_path / "other")) == 1

        cluster.workers[0].kill()
        with pytest.raises(nbcancel.DeviceLost, match=r"while running step .* died or left"):
            early.result()
        wait_until_gone(pid)
        with pytest.raises(nbcancel.DeviceLost, match="died or left"):
            session.run(next, handle, device="cluster")
        with pytest.raises(nbcancel.DeviceLost, match="has left the cluster"):
            session.run(int, device="cluster:0")
        assert status(session, "cluster:0").state == "no worker"
        (tmp_path / "go").touch()
        assert cluster.worker_above(other.result()) == cluster.worker_above(queued.result()) == 1
        assert (tmp_path / "early.runs").read_text() == "run"

        cluster.add_worker()
        wait_until(lambda: status(session, "cluster:0").state != "no worker")
        assert cluster.worker_above(session.run(os.getpid, device="cluster:0")) == 2


def test_a_device_moves_to_another_cluster_and_outlives_its_scheduler(session, tmp_path):
    with Cluster(workers=1) as first, Cluster(workers=1) as second:
        session.connect(first.address)
        handle = session.run(work.Resident, device="cluster")
        stuck = session.submit(work.block_in_c, tmp_path / "first", device="cluster")
        pid_in(tmp_path / "first")
        session.connect(second.address)
        assert first.contexts() == []
        with pytest.raises(nbcancel.StepCancelled, match="connected again"):
            stuck.result()
        with pytest.raises(nbcancel.DeviceLost, match=f"connected again, to {second.address}"):
            session.run(next, handle, device="cluster")

        steps = [session.submit(count_and_block, tmp_path / n, device="cluster") for n in "abc"]
        pids = pid_in(tmp_path / "a"), pid_in(tmp_path / "b")
        second.scheduler.kill()
        for step in steps:
            with pytest.raises(nbcancel.DeviceLost, match=r"scheduler at .* has died"):
                step.result()
        wait_until_gone(*pids)
        assert (tmp_path / "a.runs").read_text() == "run" and not (tmp_path / "c").exists()
        assert status(session, "cluster").state == "lost"

        with Cluster(workers=1, port=int(second.address.rpartition(":")[2])) as third:
            assert third.worker_above(session.run(os.getpid, device="cluster")) == 0
            session.disconnect("cluster")


UNFIT = {
    "does not have nbcancel; install nbcancel==": "sys.modules['nbcancel'] = None",
    "has nbcancel 0.0.1, but": "import nbcancel; nbcancel.__version__ = '0.0.1'",
    "runs Python 3.99, but": "sys.version_info = (3, 99, 0, 'final', 0)",
}


def test_a_worker_that_does_not_fit_is_named_and_avoided(session):
    with Cluster(workers=1) as cluster:
        session.connect(cluster.address)
        for cause, prelude in UNFIT.items():
            unfit = cluster.add_worker(prelude)
            with pytest.raises(RuntimeError, match=f"the Dask worker at tcp://.* {cause}"):
                session.connect(cluster.address, name="again")
            with pytest.raises(nbcancel.DeviceLost, match=cause):
                session.run(int, device="cluster:1")
            assert session.map(abs, [-1, -2, -3], device="cluster") == [1, 2, 3]
            unfit.kill()
            wait_until(lambda: status(session, "cluster:1").state == "no worker")


def test_a_frozen_scheduler_blocks_no_force_and_keeps_no_context(session, tmp_path):
    with Cluster(workers=1) as cluster:
        session.connect(cluster.address, keep_alive=5)
        forced, left = (
            session.submit(work.block_in_c, tmp_path / n, device="cluster") for n in "ab"
        )
        pid_in(tmp_path / "a"), pid_in(tmp_path / "b")
        cluster.scheduler.send_signal(signal.SIGSTOP)
        forced.cancel(force=True)
        wait_until(forced.cancelled)
        assert any("may still be running there" in note for note in forced.notes)
        with pytest.raises(nbcancel.DeviceLost, match="keep-alive ran out"):
            left.result()
        wait_until(lambda: not cluster.contexts())


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_takes_its_certificates_from_a_client_or_from_dasks_config(
    relay_process, session, tmp_path
):
    import dask
    from distributed import Client, Security

    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True)
    roles = "client", "scheduler", "worker"
    tls = {"tls_ca_file": cert, "require_encryption": True}
    tls |= {f"tls_{role}_{k}": v for role in roles for k, v in [("cert", cert), ("key", key)]}
    with Cluster(workers=1, tls=tls) as cluster:
        with Client(cluster.address, security=Security(**tls), set_as_default=False) as client:
            session.connect(client)
        assert session.run(abs, -1, device="cluster") == 1
        settings = {"ca-file": cert, "client.cert": cert, "client.key": key}
        with dask.config.set({f"distributed.comm.tls.{k}": v for k, v in settings.items()}):
            session.connect(cluster.address)
        assert session.run(abs, -2, device="cluster") == 2
        session.close()
