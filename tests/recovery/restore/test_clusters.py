"""Clusters after a recovery. They probe outside addresses, so they get their own network."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness.kernel import Kernel
from tests.harness.recoveries import needs, recover

SPARK = """
import os, sys; os.environ.update(SPARK_LOCAL_IP='127.0.0.1', PYSPARK_PYTHON=sys.executable)
from pyspark.sql import SparkSession
builder = SparkSession.builder.master('local[1]').config('spark.ui.enabled', False)
spark = builder.getOrCreate(); frame = spark.range(5); total = spark.sparkContext.accumulator(0)
def add(): spark.sparkContext.parallelize([1, 2], 1).foreach(total.add)
add()
"""
RAY = """
import ray
small = dict(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
def start(): ray.init(**small, _node_ip_address='127.0.0.1')
start(); double = ray.remote(lambda n: 2 * n); ref = double.remote(1); ray.get(ref)
"""


def spark(kernel):
    kernel.run(SPARK)
    for expected, way, during in ((6, "force", "pass"), (9, "crash", "add(); frame.count()")):
        after = recover(kernel, way, during)
        assert "Not kept" not in after.report, after.report
        got = kernel.value("add(), total.value, frame.count(), builder.getOrCreate() is spark")
        assert got == (None, expected, 5, True)
    kernel.run("spark.stop()")


def ray(kernel):
    kernel.run(RAY)
    after = recover(kernel, "force")
    assert "Run ray.init() again" in after.warning
    assert ("cannot run Ray" in after.report, "session of Ray" in after.says_of("ref")) == (
        True,
        True,
    )
    assert kernel.value("start() or ray.get(double.remote(2))") == 4
    kernel.run("ray.shutdown()")


def dask(kernel):
    start = "client = Client(n_workers=1, dashboard_address=None); future = client.submit(abs, -1)"
    kernel.run(f"from distributed import Client; {start}; future.result()")
    assert (
        recover(kernel, "crash").says_of("client")
        == "(its library's threads are gone). Make it again."
    )
    uses = ("client.submit(abs, -1)", "future.result()")
    assert [kernel.attempt(use).ename for use in uses] == ["DeviceLost"] * 2
    kernel.run(start)
    assert kernel.value("future.result(), client.close()") == (1, None)


def run_here(case, folder):
    with Kernel(folder) as kernel:
        globals()[case](kernel)


def run_apart(case, folder):
    program = f"import {__name__} as cases; cases.run_here({case!r}, {str(folder)!r})"
    shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-c", program]
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run(["unshare", "--map-root-user", "--net", *shell], check=True, env=environment)


@needs("pyspark")
@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_a_spark_session_goes_on_with_its_frames_and_accumulators(tmp_path):
    run_apart("spark", tmp_path)


@needs("ray")
def test_ray_is_named_and_can_be_started_again(tmp_path):
    run_apart("ray", tmp_path)


@needs("distributed")
def test_a_dask_client_is_named_and_raises_and_a_new_one_works(tmp_path):
    run_apart("dask", tmp_path)
