"""Keep-alive: clients that idle, hold the GIL, are frozen or are cut off."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.devices.remote.clusters import ROOT
from tests.devices.support import pid_in
from tests.harness.waiting import PATIENCE, wait_until, wait_until_gone

pytest.importorskip("distributed")

CLIENT = """
    import ctypes, nbcancel, os, pathlib, sys
    from tests.devices import support, work

    def attempt(fn, *args, **options):
        try:
            print(fn(*args, **options))
        except nbcancel.DeviceLost as error:
            print(error)

    def hold_gil(seconds):
        ctypes.PyDLL(None).sleep(seconds)

    session = nbcancel.Session()
"""


@pytest.fixture
def start_client(tmp_path):
    """Starts a script in a process group of its own."""
    clients = []

    def start(code, prefix=()):
        source = textwrap.dedent(CLIENT) + textwrap.dedent(code)
        clients.append(
            subprocess.Popen(
                [*prefix, sys.executable, "-u", "-c", source],
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return clients[-1]

    yield start
    for client in clients:
        client.kill()
        client.communicate()


def output_of(client):
    out = client.communicate(timeout=2 * PATIENCE)[0]
    assert client.returncode == 0
    return out.splitlines()


def test_a_living_client_keeps_its_lease_while_it_holds_the_gil(cluster, start_client):
    client = start_client(f"""
        session.connect({cluster.address!r}, keep_alive=2)
        handle = session.run(work.Resident, device="cluster")
        hold_gil(5)
        attempt(session.run, next, handle, device="cluster")
    """)
    assert output_of(client) == ["0"]


def test_a_frozen_client_is_told_once_and_gets_a_fresh_context(cluster, start_client, tmp_path):
    code = """
        session.connect({address!r}, keep_alive=2)
        handle = session.run(work.Resident, device="cluster")
        step = {busy} and session.submit(work.block_in_c, "busy", device="cluster")
        step and work.wait_for("busy")
        work.gate({name!r}, "go")
        attempt({first})
        attempt(session.run, abs, -1, device="cluster")
        attempt(handle.fetch)
    """
    cases = [
        ("a", os.kill, True, "step.result"),
        ("b", os.killpg, False, "session.run, int, device='cluster'"),
        ("c", os.kill, False, "handle.fetch"),
    ]
    clients = []
    for name, freeze, busy, first in cases:
        text = code.format(address=cluster.address, name=name, busy=busy, first=first)
        clients.append(start_client(text))
        freeze(pid_in(tmp_path / name), signal.SIGSTOP)
    wait_until(lambda: not cluster.contexts(), "the leases to run out")
    (tmp_path / "go").touch()
    for client in clients:
        os.killpg(client.pid, signal.SIGCONT)
        told, fresh, handle = output_of(client)
        assert "the keep-alive ran out: this process was frozen for over 2 s" in told
        assert "except result, which was only on the cluster" in told or "is gone" in told
        assert fresh == "1" and "is gone" in handle and "keep-alive ran out" in handle


@pytest.fixture
def own_network():
    """A command prefix that gives a script a network with nothing but loopback."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    if subprocess.run([*prefix, "sh", "true"]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    return [*prefix, "sh"]


def test_an_outage_loses_nothing_until_it_outlasts_the_lease(start_client, own_network):
    client = start_client(
        """
        import numpy as np, psutil, subprocess, time
        from tests.harness.waiting import wait_until
        from tests.devices.remote.clusters import Cluster

        def ip(words, prefix=()):
            subprocess.run([*prefix, "ip", *words.split()], check=True)

        def state(name):
            return support.status(session, name).state

        def talk(array):
            work.gate("started", "cut")
            for number in range(3):
                print("line", number)
            work.mark("finished")
            return -array

        holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "touch made; exec cat"],
                                  stdin=subprocess.PIPE)
        work.wait_for("made")
        there = ["nsenter", f"--target={holder.pid}", "--net"]
        ip(f"link add name near type veth peer name far netns {holder.pid}")
        for words in ("address add 10.9.0.1/24 dev near", "link set near up"):
            ip(words)
        for words in ("address add 10.9.0.2/24 dev far", "link set far up", "link set lo up"):
            ip(words, there)
        with Cluster(workers=1, host="10.9.0.2", prefix=there) as cluster:
            session.connect(cluster.address, "long", keep_alive=600)
            session.connect(cluster.address, "short", keep_alive=3)
            handles = [session.run(work.Resident, device=name) for name in ("long", "short")]
            array = np.arange(2_000_000)
            running = session.submit(talk, array, device="long")
            doomed = session.submit(work.block_in_c, "doomed", device="short")
            pid = support.pid_in(pathlib.Path("doomed"))
            work.wait_for("started")
            ip("link set far down", there)
            work.mark("cut")
            late = session.submit(next, handles[0], device="long")
            work.wait_for("finished")
            attempt(doomed.result)
            wait_until(lambda: not psutil.pid_exists(pid) and state("long") == "not answering")
            ip("link set far up", there)
            same = np.array_equal(running.result(), -array)
            print(same, late.result(), session.run(next, handles[0], device="long"))
            attempt(session.run, abs, -1, device="short")
            session.close()
            print(cluster.contexts())
        holder.communicate()
        """,
        own_network,
    )
    lost, *rest = output_of(client)
    assert "keep-alive ran out: this process could not reach the scheduler for over 3 s" in lost
    assert rest == ["line 0", "line 1", "line 2", "True 0 1", "1", "[]"]


def test_a_local_clusters_scheduler_stands_still_with_the_kernel(
    start_client, own_network, tmp_path
):
    """It needs its own network, as some of Dask's defaults look for a route to the internet."""
    client = start_client(
        """
        from distributed import Client, LocalCluster
        options = dict(n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0",
                       scheduler_kwargs={"dashboard": False})
        with LocalCluster(host="127.0.0.1", **options) as cluster:
            session.connect(cluster, keep_alive=2)
            pid, handle = session.run(lambda: (os.getpid(), work.Resident()), device="cluster")
            hold_gil(5)
            attempt(session.run, next, handle, device="cluster")
            print(pid)
            work.gate("frozen", "go")
            attempt(session.run, next, handle, device="cluster")
            attempt(session.run, abs, -1, device="cluster")
            step = session.submit(work.block_in_c, "started", device="cluster")
            work.wait_for("started")
        attempt(step.result)
        with Client(processes=False, **options) as client:
            session.connect(client)
            print(session.run(os.getpid, device="cluster") != os.getpid())
            session.close()
        """,
        own_network,
    )
    assert client.stdout.readline() == "0\n"
    pid = int(client.stdout.readline())
    os.kill(pid_in(tmp_path / "frozen"), signal.SIGSTOP)
    wait_until_gone(pid)
    (tmp_path / "go").touch()
    client.send_signal(signal.SIGCONT)
    expired, fresh, closed, in_process = output_of(client)
    assert "keep-alive ran out" in expired and "shut down" in closed
    assert (fresh, in_process) == ("1", "True")
