"""Remote devices beside plain Dask, on one cluster of two workers on loopback.

Run it as ``python -m tests.benchmarks.remote``.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from distributed import Client

import nbcancel
from tests.devices import work
from tests.devices.remote.clusters import ROOT, Cluster
from tests.devices.support import pid_in
from tests.harness.waiting import is_alive, wait_until

KEEP_ALIVE = 3
TRAFFIC_SECONDS = 4


def seconds(fn):
    began = time.perf_counter()
    fn()
    return time.perf_counter() - began


def compare(title, ours, theirs, rounds, target=""):
    """They take turns, so that both meet the same load."""
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    mine, plain = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    print(f"{title}: {mine:.2f} ms, Dask {plain:.2f} ms, ratio {mine / plain:.3f}{target}")


def count_tasks(dask_scheduler):
    return len(dask_scheduler.tasks)


def calls(session, client):
    session.run(np.ones, 1, device="cluster")
    session.map(time.sleep, [0.1] * 4, device="cluster")
    client.gather(client.map(np.ones, range(4)))
    compare(
        "empty step",
        lambda: session.run(int, device="cluster"),
        lambda: client.submit(int, pure=False).result(),
        300,
        " (target: at most 1.5)",
    )
    items = range(10_000)
    compare(
        "map of 10,000 small items",
        lambda: session.map(abs, items, device="cluster"),
        lambda: client.gather(client.map(abs, items, pure=False)),
        1,
        " (target: at most 1)",
    )
    wait_until(lambda: not client.run_on_scheduler(count_tasks))
    array = np.ones(16 << 20)
    compare(
        "128 MiB there and back",
        lambda: session.run(np.negative, array, device="cluster"),
        lambda: client.submit(np.negative, client.scatter(array, hash=False)).result(),
        3,
    )


def force(session, folder):
    times = []
    for index in range(10):
        step = session.submit(work.hold_gil, folder / f"force{index}", device="cluster")
        worker = psutil.Process(pid_in(folder / f"force{index}"))
        time.sleep(0.1)
        began = time.perf_counter()
        step.cancel(force=True)
        wait_until(lambda worker=worker: not is_alive(worker.pid))
        times.append(1000 * (time.perf_counter() - began))
        wait_until(step.done)
    print(
        f"force to a free remote CPU: {statistics.median(times):.0f} ms, worst {max(times):.0f} ms "
        "(target: under 300; Dask cannot stop a running task)"
    )


def expiry(cluster, folder):
    for how in (signal.SIGKILL, signal.SIGSTOP):
        code = (
            "import nbcancel, numpy; from tests.devices import work\n"
            "session = nbcancel.Session()\n"
            f"session.connect({cluster.address!r}, 'far', {KEEP_ALIVE})\n"
            "held = session.run(lambda: work.Resident(numpy.ones(1 << 25)), device='far')\n"
            f"session.run(work.block_in_c, {str(folder / how.name)!r}, device='far')"
        )
        command = [sys.executable, "-c", code]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as client:
            try:
                pid_in(folder / how.name)
                os.kill(client.pid, how)
                taken = seconds(lambda: wait_until(lambda: not cluster.contexts()))
            finally:
                client.kill()
        print(
            f"memory back after {how.name} of the client: keep_alive + {taken - KEEP_ALIVE:.2f} s "
            "(target: at most 2)"
        )


def count_messages(dask_scheduler):
    (hub,) = (p for name, p in dask_scheduler.plugins.items() if name.startswith("nbcancel"))
    return hub.renewals, hub.beats, sum(len(lease.routes) for lease in hub.leases.values())


def traffic():
    """One client, with one context under each of more and more Dask workers."""
    with Cluster(workers=0) as cluster, nbcancel.Session() as session:
        session.connect(cluster.address)
        with Client(cluster.address, set_as_default=False) as client:
            print("contexts  renewals/s from the client  beats/s within the cluster")
            started = 0
            for count in (1, 5, 10, 20):
                cluster.add_worker(count=count - started)
                wait_until(
                    lambda n=count: any(d.name == f"cluster:{n - 1}" for d in session.devices)
                )
                for number in range(started, count):
                    session.run(int, device=f"cluster:{number}")
                started = count
                before = np.array(client.run_on_scheduler(count_messages))
                time.sleep(TRAFFIC_SECONDS)
                after = np.array(client.run_on_scheduler(count_messages))
                renewals, beats, _ = (after - before) / TRAFFIC_SECONDS
                print(f"{after[2]:8}  {renewals:26.1f}  {beats:26.1f}")


def main():
    with tempfile.TemporaryDirectory() as name, Cluster() as cluster:
        with nbcancel.Session() as session, Client(cluster.address) as client:
            session.connect(client)
            calls(session, client)
            force(session, Path(name))
        expiry(cluster, Path(name))
    traffic()


if __name__ == "__main__":
    main()
