"""Pools and child processes after a rollback, which has lost their threads: nothing hangs."""

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import force, roll_back

POOLS = """
import multiprocessing, subprocess, threading
from concurrent.futures import ThreadPoolExecutor
processes, queue = multiprocessing.Pool(1), multiprocessing.Queue()
threads = ThreadPoolExecutor(1); threads.submit(int).result()
task = ThreadPoolExecutor().submit(threading.Event().wait)
while not task.running(): pass
server = subprocess.Popen(['sleep', '600'])
"""


@pytest.fixture(scope="module")
def forced(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run(POOLS)
        yield roll_back(kernel)


def test_the_report_names_those_that_cannot_go_on(forced):
    assert "the variables processes, queue;" in forced.stderr


def test_a_thread_pool_starts_new_threads(forced):
    assert forced.kernel.value("threads.submit(abs, -1).result()") == 1


def test_a_task_that_was_running_raises(forced):
    assert forced.kernel.attempt("task.result()").ename == "DeviceLost"


def test_a_process_pool_refuses_work(forced):
    assert forced.kernel.attempt("processes.map(abs, [1])").ename == "ValueError"


def test_an_earlier_cells_subprocess_goes_on_and_can_be_waited_for(forced):
    assert forced.kernel.value("server.poll()") is None
    forced.kernel.run("server.kill(); server.wait()")


def test_threaded_libraries_work_afterwards(kernel):
    pytest.importorskip("sklearn")
    use = """
a = np.random.rand(400, 400)
results = (a @ a).shape, KMeans(2, n_init=1).fit(a).labels_.shape
results += (joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3)),)"""
    kernel.run(f"import joblib, numpy as np; from sklearn.cluster import KMeans{use}")
    assert "Exception ignored" not in force(kernel).stderr
    kernel.run(f"before = results{use}")
    assert kernel.value("results == before")
