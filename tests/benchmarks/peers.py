"""nbcancel's ``cpu`` device beside Pebble, loky and Ray: ``python -m tests.benchmarks.peers``.

Ray probes a public address when it starts. So the whole run moves into a network namespace that has
nothing but loopback, and Ray is left out where one cannot be made.
"""

import argparse
import contextlib
import fcntl
import importlib.util
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def nothing():
    return None


def stuck_in_c(path):
    Path(f"{path}.partial").write_text(str(os.getpid()))
    os.rename(f"{path}.partial", path)
    return sum(range(10**12))


def needs_sklearn():
    from sklearn.linear_model import LinearRegression

    return round(float(LinearRegression().fit([[0], [1]], [0, 2]).coef_[0]))


def double(array):
    return array * 2


class Nbcancel:
    def __init__(self):
        import nbcancel

        self.session = nbcancel.Session()

    def call(self, fn, *args):
        return self.session.run(fn, *args, device="cpu")

    def start(self, fn, *args):
        """On the home worker, as the peers have only one: an idle spare would make it too easy."""
        return self.session.submit(self.call, fn, *args)

    def kill(self, step):
        step.cancel(force=True)
        with contextlib.suppress(Exception):
            step.result()

    def close(self):
        self.session.close()


class Pebble:
    def __init__(self):
        import pebble

        self.pool = pebble.ProcessPool(1)

    def call(self, fn, *args):
        return self.start(fn, *args).result()

    def start(self, fn, *args):
        return self.pool.schedule(fn, args)

    def kill(self, future):
        future.cancel()

    def close(self):
        self.pool.stop()
        self.pool.join()


class Loky:
    def __init__(self):
        import loky

        self.new_pool = lambda: loky.ProcessPoolExecutor(1)
        self.pool = self.new_pool()

    def call(self, fn, *args):
        return self.start(fn, *args).result()

    def start(self, fn, *args):
        return self.pool.submit(fn, *args)

    def kill(self, future):
        self.close()
        self.pool = self.new_pool()

    def close(self):
        self.pool.shutdown(kill_workers=True)


class Ray:
    def __init__(self):
        if not has_only_loopback():
            raise RuntimeError("Ray may run only in a network namespace with nothing but loopback")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        self.ray, self.remotes = ray, {}
        ray.init(
            address="local",
            num_cpus=1,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=3 << 30,
            _node_ip_address="127.0.0.1",
        )

    def call(self, fn, *args):
        return self.ray.get(self.start(fn, *args))

    def start(self, fn, *args):
        if fn not in self.remotes:
            self.remotes[fn] = self.ray.remote(max_retries=0)(fn)
        return self.remotes[fn].remote(*args)

    def kill(self, reference):
        self.ray.cancel(reference, force=True)

    def close(self):
        self.ray.shutdown()


PEERS = {"nbcancel": Nbcancel, "pebble": Pebble, "loky": Loky, "ray": Ray}


def timed(fn, *args):
    began = time.perf_counter()
    fn(*args)
    return time.perf_counter() - began


def settle():
    """Let background work end, such as imports ahead of time, as it would while a user types."""

    def cpu_seconds():
        total = 0.0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    for _ in range(15):
        before = cpu_seconds()
        time.sleep(0.3)
        if abs(cpu_seconds() - before) < 0.05:
            return


def empty_call(peer):
    for _ in range(100):
        peer.call(nothing)
    settle()
    return statistics.median(timed(peer.call, nothing) for _ in range(2000))


def kill_and_go_on(peer):
    def once():
        assert peer.call(needs_sklearn) == 2
        settle()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pid")
            running = peer.start(stuck_in_c, str(path))
            while not path.exists():
                time.sleep(0.01)
            time.sleep(0.1)
            began = time.perf_counter()
            peer.kill(running)
            assert peer.call(needs_sklearn) == 2
            return time.perf_counter() - began

    times = [once()]
    while len(times) < 5 and sum(times) < 3:
        times.append(once())
    return statistics.median(times)


def array_there_and_back(peer):
    """The first time, and the median of repeats: those find Ray's shared memory warm."""
    import numpy as np

    array = np.ones(512 << 17)

    def once():
        assert peer.call(double, array)[::512].sum() == 2 * len(array[::512])

    # A virtual machine is slow to hand out memory that nobody has used lately.
    np.ones(5 * len(array))
    assert peer.call(double, array[:1]) == 2
    first, repeats = timed(once), [timed(once)]
    while len(repeats) < 5 and sum(repeats) < 3:
        repeats.append(timed(once))
    return first, statistics.median(repeats)


TARGETS = {
    "Empty call": 1.5,
    "Force-stop C, then scikit-learn": 10,
    "512 MiB there and back, first": 1.5,
    "512 MiB there and back, again": 1.5,
}


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def bring_loopback_up():
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", up))


def namespace_prefix():
    prefix = ["unshare", "--map-root-user", "--net"]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def measure(name, in_namespace):
    """Runs in a process of its own, so that no peer inherits another's imports or threads."""
    if in_namespace:
        bring_loopback_up()
    peer = PEERS[name]()
    try:
        times = empty_call(peer), kill_and_go_on(peer), *array_there_and_back(peer)
        print("\n" + json.dumps(dict(zip(TARGETS, times, strict=True))))
    finally:
        peer.close()


def compare(names):
    prefix, results = namespace_prefix(), {}
    for name in names:
        if not importlib.util.find_spec(name):
            print(f"{name} is left out: it is not installed")
        elif name == "ray" and not prefix:
            print("ray is left out: no network namespace can be made here")
        else:
            command = [*prefix, sys.executable, "-m", __spec__.name, "--measure", name]
            run = subprocess.run(command + ["--in-namespace"] * bool(prefix), capture_output=True)
            if run.returncode:
                sys.exit(f"{name} failed:\n{run.stderr.decode()[-3000:]}")
            results[name] = json.loads(run.stdout.splitlines()[-1])
            print(f"{name} has been measured", flush=True)
    print(f"{'ms':32}" + "".join(f"{name:>11}" for name in results) + "   lead (target)")
    for line, target in TARGETS.items():
        row = f"{line:32}" + "".join(f"{times[line] * 1e3:11.3f}" for times in results.values())
        others = [times[line] for name, times in results.items() if name != "nbcancel"]
        if others and "nbcancel" in results:
            row += f"   {min(others) / results['nbcancel'][line]:.2f}x ({target}x)"
        print(row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=list(PEERS))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options.in_namespace)
    else:
        compare(options.peers)
