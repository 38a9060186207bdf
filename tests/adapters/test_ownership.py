"""What libraries start: their work for the cell ends, and their helpers live on."""

import textwrap

import pytest

from tests.adapters.hosts import KernelHost
from tests.harness.waiting import is_alive, wait_until

LIBRARY = """
import subprocess, threading, time
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(2)
done = threading.Event()

def _serve():
    while not done.wait(0.005):
        pass

def connect():
    global helper, daemon
    helper = threading.Thread(target=_serve, name="keep-alive", daemon=True)
    helper.start()
    daemon = subprocess.Popen(["sleep", "600"])

def save_in_background():
    return pool.submit(_serve)

def _launch(command):
    return subprocess.Popen(command, shell=True)

def convert(command):
    _launch(command).wait()

def compute(started):
    global crunching
    crunching = threading.Thread(target=_serve)
    crunching.start()
    started()
    time.sleep(600)
"""


@pytest.fixture
def fresh(kernel, tmp_path):
    host = KernelHost(kernel)
    host.enter(tmp_path)
    return host


def test_a_librarys_helpers_are_spared_and_reported_unless_it_is_waiting(fresh, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "client.py").write_text(LIBRARY)
    fresh.run("sys.path.append(os.path.abspath('site-packages')); import client")
    outcome = fresh.stop(
        "client.connect(); saving = client.save_in_background(); client.convert(shell('tool'))",
        "tool",
    )
    assert not is_alive(fresh.pid("tool"))
    assert "left running, because client" in outcome.notes
    assert "'keep-alive'" in outcome.notes and "(sleep)" in outcome.notes
    fresh.stop("client.compute(lambda: mark('computing'))", "computing")
    fresh.run(
        """
        assert not client.crunching.is_alive()
        assert client.helper.is_alive() and client.daemon.poll() is None and saving.running()
        """
    )


def test_a_data_loaders_persistent_workers_and_tqdms_monitor_live_on(fresh):
    from importlib.util import find_spec

    if not find_spec("torch"):
        pytest.skip("needs torch")
    fresh.run(
        """
        import torch, tqdm
        loader = torch.utils.data.DataLoader(range(8), num_workers=2, persistent_workers=True)
        """
    )
    outcome = fresh.stop("for batch in tqdm.tqdm(loader): spin('training')", "training")
    assert "left" not in outcome.notes
    fresh.run("assert sum(loader).item() == 28 and tqdm.tqdm.monitor.is_alive()")


def test_a_local_dask_cluster_lives_on_and_dasks_threads_stop(fresh):
    pytest.importorskip("distributed")
    fresh.run("import dask, distributed")
    fresh.stop("dask.compute([dask.delayed(spin)(name) for name in 'ab'], num_workers=2)", "a", "b")
    assert fresh.marked("a-ended", "b-ended")
    fresh.stop(
        textwrap.dedent(
            """
            client = distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None)
            before = client.submit(os.getpid, pure=False).result()
            spin("cell")
            """
        ),
        "cell",
    )
    fresh.run("assert client.submit(os.getpid, pure=False).result() == before; client.shutdown()")


def test_an_earlier_loky_executor_stays_usable(fresh):
    pytest.importorskip("loky")
    fresh.run("import loky; pool = loky.get_reusable_executor(1); pool.submit(abs, 1).result()")
    fresh.stop("list(pool.map(spin, 'abc'))", "a")
    wait_until(lambda: fresh.marked("a-ended"))
    fresh.run("assert pool.submit(abs, -1).result() == 1 and not marked('b')")
