"""PySpark in local mode. All cases share one kernel and one JVM."""

import contextlib
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.harness.network import LOOPBACK_ONLY, offline
from tests.harness.recoveries import needs, recover
from tests.harness.shared import shared_kernel
from tests.harness.waiting import wait_until_gone

pytestmark = [needs("pyspark"), pytest.mark.skipif(not shutil.which("java"), reason="needs Java")]

START = """
import os, sys, threading, time, nbcancel
os.environ['PYSPARK_PYTHON'] = sys.executable
from pyspark.sql import SparkSession, functions
builder = SparkSession.builder.master('local[2]').config(map={
    'spark.ui.enabled': False, 'spark.ui.showConsoleProgress': False, 'spark.log.level': 'OFF',
    'spark.sql.shuffle.partitions': 1,
    'spark.driver.extraJavaOptions': '-XX:TieredStopAtLevel=1 -XX:+UseSerialGC'})
spark = builder.getOrCreate(); sc = spark.sparkContext
"""
HELPERS = """
def slow(rows=10**6, parts=1):
    '''Each row says that it has begun, and sleeps in the JVM.'''
    begin = f"java_method('java.lang.System', 'setProperty', 'began', string(id))"
    sleep = "java_method('java.lang.Thread', 'sleep', 20 + id - id)"
    return spark.range(0, rows, 1, parts).selectExpr('id', f'length(concat({begin}, {sleep})) n')

def announce():
    '''Makes the file `running` once a task is at a row.'''
    system = sc._jvm.System
    system.clearProperty('began')
    def watch():
        while system.getProperty('began') is None:
            time.sleep(0.02)
        open('running', 'w').close()
    with nbcancel.Adapter.unowned():
        threading.Thread(target=watch).start()

def tasks():
    counts = sc._jsc.sc().taskScheduler().runningTasksByExecutors()
    return sum(map(int, counts.values().mkString(',').split(','))) if counts.nonEmpty() else 0

def until(path):
    with open('running', 'w') as file: file.write(str(os.getpid()))
    while not os.path.exists(path):
        time.sleep(0.01)
    return 7

def in_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    return lambda: thread.join() or results

def settings():
    group, pool = map(sc.getLocalProperty, ['spark.jobGroup.id', 'pool'])
    tags = sorted(sc.getJobTags()), sorted(spark.getTags())
    return group, pool, *tags, SparkSession.getActiveSession() is not None
"""
SET = "sc.setJobGroup('mine', 'x', True); sc.addJobTag('job'); spark.addTag('sql')"
SET += "; sc.setLocalProperty('pool', 'p')"
AS_SET = ("mine", "p", ["job"], ["sql"], True)
ENDLESS = "slow().agg({'n': 'sum'}).collect()"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with shared_kernel(tmp_path_factory, **offline()) as kernel:
        kernel.run(HELPERS)
        stop_as_the_jvm_starts(kernel)
        first = stop(kernel, f"{START}\nuntil('never')")
        assert "nbcancel:" not in first.text
        yield kernel


def stop_as_the_jvm_starts(kernel):
    cell = kernel.start(START, stop_on_error=False)

    def jvms():
        with contextlib.suppress(psutil.Error):
            return [each.pid for each in kernel.processes() if each.name() == "java"]

    starting = kernel.wait_until(jvms, "a JVM")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(*starting)


def start(kernel, code):
    running = kernel.folder / "running"
    running.unlink(missing_ok=True)
    cell = kernel.start(code, stop_on_error=False)
    kernel.wait_until(lambda: cell.ended or running.exists(), "Spark to be at work")
    assert not cell.ended, cell.traceback
    return cell


def stop(kernel, code):
    cell = start(kernel, code)
    kernel.stop()
    assert cell.wait().ename == "Cancelled", cell.traceback
    assert "py4j" not in cell.text.lower(), cell.text
    return cell


def check_quiet(kernel, cell):
    """By the time that the cell has ended, Spark is idle or the cell has said that it is not."""
    if "Spark is still busy" in cell.stderr:
        kernel.wait_until(lambda: kernel.value("tasks()") == 0, "the tasks to end")
    assert kernel.value("list(sc.statusTracker().getActiveJobsIds()), tasks()") == ([], 0)


@pytest.mark.parametrize(
    "action",
    [
        ENDLESS,
        "slow().write.mode('overwrite').csv('rows')",
        "slow().toPandas()",
        "list(slow().toLocalIterator())",
        "spark.range(9).join(functions.broadcast(slow()), 'id').collect()",
        f"while True:\n    try: {ENDLESS}\n    except Exception: pass",
        f"in_thread(lambda: {ENDLESS})()",
    ],
    ids=["collect", "write", "arrow", "iterator", "broadcast", "loop", "thread"],
)
def test_one_stop_ends_the_job(spark, action):
    cell = stop(spark, f"announce()\n{action}")
    assert "left behind" not in cell.stderr
    check_quiet(spark, cell)


@pytest.mark.parametrize(
    "action",
    [
        "sc.parallelize(['never'], 1).map(until).collect()",
        "spark.sql('select \"never\" p').select(functions.udf(until, useArrow=False)('p')).show()",
    ],
    ids=["rdd", "udf"],
)
def test_a_python_task_is_ended_and_a_second_stop_costs_nothing(spark, action):
    cell = start(spark, action)
    worker = int(spark.wait_until((spark.folder / "running").read_text))
    spark.stop()
    spark.stop_again()
    assert cell.wait().ename == "Cancelled"
    assert "was forced" not in cell.text
    check_quiet(spark, cell)
    wait_until_gone(worker)


def test_sparks_monitor_has_the_private_members_that_end_a_python_task_early(spark):
    spark.run(
        "from nbcancel.adapters.engines.spark import _OF_A_MONITOR\n"
        "kind = sc._jvm.java.lang.Class.forName("
        "'org.apache.spark.api.python.BasePythonRunner$MonitorThread')\n"
        "names = {m.getName() for m in (*kind.getDeclaredFields(), *kind.getDeclaredMethods())}"
    )
    assert spark.value("[name for name in _OF_A_MONITOR if name not in names]") == []


def test_clean_up_code_can_use_spark(spark):
    cell = stop(spark, f"announce()\ntry: {ENDLESS}\nfinally: print(spark.range(4).count())")
    assert cell.stdout == "4\n"
    check_quiet(spark, cell)


def test_a_timeout_ends_its_job_and_the_cell_goes_on(spark):
    cell = spark.run(f"""
try:
    with nbcancel.timeout(0.5): {ENDLESS}
except nbcancel.DeadlineExceeded:
    print(spark.range(5).count())""")
    assert cell.stdout == "5\n"
    check_quiet(spark, cell)


def test_a_shielded_job_runs_to_its_end(spark):
    stop(spark, "announce()\nwith nbcancel.shield(): rows = len(slow(40).collect())")
    assert spark.value("rows") == 40


def test_an_earlier_cells_job_in_the_same_group_goes_on_even_if_the_session_is_new(spark):
    spark.run("spark.stop()")
    earlier = f"""
def earlier():
    sc.setJobGroup('mine', 'x')
    return sc.parallelize(['go'], 1).map(until).collect()
with nbcancel.Adapter.unowned(): result = in_thread(earlier)
while not os.path.exists('running'): time.sleep(0.01)
os.rename('running', 'earlier'); {SET}; announce(); {ENDLESS}"""
    cell = spark.start(f"import os; os.system('rm -f running')\n{START}{earlier}")
    marks = [spark.folder / name for name in ("earlier", "running")]
    spark.wait_until(lambda: cell.ended or all(mark.exists() for mark in marks), "both jobs")
    spark.stop()
    assert cell.wait().ename == "Cancelled", cell.traceback
    assert spark.value("open('go', 'w').close() or result(), settings()") == ([[7]], AS_SET)


def test_a_call_that_is_no_job_is_left_and_named_and_the_settings_are_kept(spark):
    spark.run(f"{SET}; gate = sc._jvm.java.util.concurrent.Semaphore(0)")
    wait = """
def watch():
    while not gate.hasQueuedThreads(): time.sleep(0.02)
    open('running', 'w').close()
with nbcancel.Adapter.unowned(): in_thread(watch)
gate.acquire()"""
    assert "still busy with a call of acquire()" in stop(spark, wait).stderr
    assert spark.value("gate.release() or settings()") == AS_SET
    spark.run("spark.range(3).count(); assert sc.statusTracker().getJobIdsForGroup('mine')")


def test_only_the_cells_own_streaming_query_is_stopped(spark):
    query = "spark.readStream.format('rate').load().writeStream.format('noop').queryName"
    every = "trigger(processingTime='1 hour').start()"
    spark.run(f"earlier = {query}('earlier').{every}")
    own = f"own = {query}('own').{every}; open('running', 'w').close(); own.awaitTermination()"
    assert "stopping Spark's streaming query own" in stop(spark, own).stderr
    spark.wait_until(lambda: not spark.value("own.isActive"), "the query to stop")
    assert spark.value("own.exception(), earlier.isActive, earlier.stop()") == (None, True, None)


def test_the_line_under_the_cell_counts_tasks_and_its_button_cancels(spark):
    cell = spark.start("slow(10**6, 7).collect()", stop_on_error=False)
    spark.wait_until(lambda: cell.ended or "0 of 7" in spark.widget_text() + str(cell.all_messages))
    spark.click("Cancel")
    assert cell.wait().ename == "Cancelled"
    check_quiet(spark, cell)


def test_mllib_in_a_background_step_is_cancelled(spark):
    fit = """
from pyspark.ml.feature import MinMaxScaler, VectorAssembler
rows = VectorAssembler(inputCols=['n'], outputCol='v').transform(slow())
announce()
step = nbcancel.get_session().submit(MinMaxScaler(inputCol='v').fit, rows, device='kernel')"""
    (spark.folder / "running").unlink(missing_ok=True)
    cell = spark.run(fit)
    spark.wait_until((spark.folder / "running").exists, "the job")
    spark.run("step.cancel()")
    spark.wait_until(lambda: spark.value("step.state") == "cancelled", "the step to end")
    spark.wait_until(lambda: spark.value("tasks()") == 0, "the tasks to end")
    check_quiet(spark, cell)


def test_an_error_is_sparks_own(spark):
    cell = spark.attempt("spark.sql('select nothing')")
    assert (cell.ename, "nbcancel/" in cell.traceback) == ("AnalysisException", False)


def test_a_session_goes_on_after_a_recovery_with_its_frames_and_accumulators(spark):
    spark.run("""
frame = spark.range(5); total = sc.accumulator(0)
def add(): sc.parallelize([1, 2], 1).foreach(total.add)
add()""")
    for expected, way, during in ((6, "force", "pass"), (9, "crash", "add(); frame.count()")):
        after = recover(spark, way, during)
        assert "Not kept" not in after.report, after.report
        got = spark.value("add(), total.value, frame.count(), builder.getOrCreate() is spark")
        assert got == (None, expected, 5, True)
    check_quiet(spark, stop(spark, f"announce(); {ENDLESS}"))


def test_a_missing_private_name_gives_one_warning_and_leaves_no_hook():
    script = """
import nbcancel, pyspark
from py4j.clientserver import JavaClient
with nbcancel.Session(): print('send_command' in vars(JavaClient))
print('send_command' in vars(JavaClient))
del pyspark.SparkContext._do_init
with nbcancel.Session(): print('send_command' in vars(JavaClient))"""
    done = subprocess.run([*LOOPBACK_ONLY, sys.executable, "-c", script], capture_output=True)
    assert done.stdout.split() == [b"True", b"False", b"False"], done.stderr
    assert done.stderr.count(b"Stop cannot reach into pyspark") == 1
