"""Ray on one machine. All cases share one kernel and its cluster."""

import contextlib
import subprocess
import sys

import pytest

from tests.harness.network import LOOPBACK_ONLY, offline
from tests.harness.recoveries import needs, recover
from tests.harness.shared import shared_kernel
from tests.harness.waiting import is_alive

pytestmark = needs("ray")

HELPERS = """
import asyncio, ctypes, os, threading, time, nbcancel, ray

def start():
    small = dict(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    ray.init(**small, _node_ip_address='127.0.0.1')

def mark(name):
    with open(f'{name}.part', 'w') as file: file.write(str(os.getpid()))
    os.rename(f'{name}.part', f'{name}.mark')

def until(name):
    try:
        mark(name)
        while not os.path.exists(f'{name}-go.mark'): time.sleep(0.02)
        return 7
    finally:
        mark(f'{name}-ended')

def stream(name):
    yield until(name)

def swallow(name):
    while True:
        try: until(name)
        except KeyboardInterrupt: pass

def hold_the_gil(name):
    while True:
        try: mark(name); ctypes.PyDLL(None).sleep(600)
        except KeyboardInterrupt: pass

def parent(child, name):
    return ray.get(ray.remote(child).remote(name))

class Plain:
    def call(self, fn, *args): return fn(*args)

class Asynchronous:
    async def wait(self, name):
        try: mark(name); await asyncio.sleep(600)
        finally: mark(f'{name}-ended')

def task(fn, *args, **options):
    return ray.remote(fn).options(num_cpus=0.1, **options).remote(*args)

def is_held(binary):
    return binary.hex().encode() in ray._private.worker.global_worker.core_worker \\
        .get_all_reference_counts()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with shared_kernel(tmp_path_factory, **offline()) as kernel:
        kernel.run(HELPERS)
        first = stop(kernel, "start(); ray.get(task(until, 'a'))", "a")
        assert "left running" not in first.stderr
        yield kernel
        kernel.run("ray.shutdown()")


@pytest.fixture
def ray(cluster):
    for path in cluster.folder.glob("*.mark"):
        path.unlink()
    return cluster


def marked(kernel, *names):
    return all((kernel.folder / f"{name}.mark").exists() for name in names)


def pid(kernel, name):
    return int((kernel.folder / f"{name}.mark").read_text())


def stop(kernel, code, *marks, force=False):
    cell = kernel.start(code, stop_on_error=False)
    kernel.wait_until(lambda: cell.ended or marked(kernel, *marks), f"the marks {marks}")
    assert not cell.ended, cell.traceback
    kernel.stop()
    if force:
        kernel.stop_again()
    assert cell.wait().ename == "Cancelled", cell.traceback
    assert not any(word in cell.text for word in ("was forced", "left behind")), cell.text
    return cell


@contextlib.contextmanager
def earlier_task(kernel):
    """A block during which an earlier cell's task runs. It must then finish."""
    kernel.run("earlier = task(until, 'earlier')")
    kernel.wait_until(lambda: marked(kernel, "earlier"), "the earlier task")
    yield
    assert kernel.value("mark('earlier-go') or ray.get(earlier)") == 7


@pytest.mark.parametrize(
    "code",
    [
        "ray.get(ray.remote(until).remote('a'))",
        "ray.wait(task(until, 'a', num_returns=2))",
        "next(task(stream, 'a'))",
        "await task(until, 'a')",
        "task(until, 'a'); time.sleep(600)",
        "t = threading.Thread(target=lambda: ray.get(task(until, 'a'))); t.start(); t.join()",
        "ray.get(task(parent, until, 'a'))",
    ],
    ids=["get", "wait", "generator", "await", "dropped", "thread", "child"],
)
def test_one_stop_ends_the_task(ray, code):
    cell = stop(ray, code, "a")
    ray.wait_until(lambda: marked(ray, "a-ended"), "the task's clean-up")
    assert "cancelling 1 unfinished Ray task" in cell.stderr


def test_queued_tasks_never_start_and_other_tasks_and_results_stay(ray):
    with earlier_task(ray):
        code = """
done = task(lambda n: abs(n), -2); ray.wait([done])
queued = [task(mark, 'queued', resources={'absent': 1}), task(lambda n: abs(n), earlier)]
try: mark('waiting'); ray.get([earlier, *queued])
finally: saved = ray.get(task(lambda n: abs(n), -3))"""
        stop(ray, code, "waiting")
        assert ray.value("ray.get(done), saved") == (2, 3)
        errors = [ray.attempt(f"ray.get(queued[{n}], timeout=20)").ename for n in range(2)]
        assert errors == ["TaskCancelledError"] * 2


@pytest.mark.parametrize("wait", ["ray.get(earlier)", "ray.wait([earlier], timeout=600)"])
def test_a_wait_for_an_earlier_task_ends_on_any_thread_and_under_a_timeout(ray, wait):
    with earlier_task(ray):
        thread = f"t = threading.Thread(target=lambda: (mark('a'), {wait})); t.start(); t.join()"
        stop(ray, thread, "a")
        assert ray.attempt(f"with nbcancel.timeout(0.2): {wait}").ename == "DeadlineExceeded"


def test_waits_that_are_not_cancelled_end_as_rays_own(ray):
    with earlier_task(ray):
        timed_out = ray.attempt("ray.get(earlier, timeout=0.2)")
        assert (timed_out.ename, "nbcancel/" in timed_out.traceback) == ("GetTimeoutError", False)
        assert ray.value("ray.wait([earlier], timeout=0.2) == ([], [earlier])")
        assert "ValueError" in ray.attempt("ray.get([earlier, task(lambda: int('x'))])").ename
        assert ray.attempt("ray.wait([earlier], timeout=-1)").ename == "ValueError"
        ray.run("from ray import wait; assert ray.get(task(lambda: wait([]))) == ([], [])")


@pytest.mark.parametrize(
    ("call", "force"),
    [("swallow", False), ("hold_the_gil", True), ("parent, hold_the_gil", False)],
)
def test_a_task_that_does_not_end_is_killed(ray, call, force):
    cell = stop(ray, f"ray.get(task({call}, 'a'))", "a", force=force)
    cell.wait_for("killed in Ray")
    killed = pid(ray, "a")
    ray.wait_until(lambda: not is_alive(killed), "the worker to end")
    assert "still running" not in cell.stderr


def test_a_finished_result_is_let_go_while_its_cell_still_runs(ray):
    ray.run("""
binary = task(until, 'a').binary()
assert is_held(binary)
mark('a-go')
while is_held(binary): time.sleep(0.01)""")
    ray.run("binary = task(until, 'b').binary()")
    ray.wait_until(lambda: not ray.value("is_held(binary)"), "an ended cell to hold nothing")
    ray.run("mark('b-go')")


def test_an_earlier_actor_lives_and_its_call_is_named_and_the_cells_own_is_killed(ray):
    ray.run("old = ray.remote(Plain).remote(); loop = ray.remote(Asynchronous).remote()")
    code = """
new = ray.remote(Plain).remote()
calls = [new.call.remote(until, 'new'), loop.wait.remote('loop'), old.call.remote(until, 'old')]
ray.get([*calls, old.call.remote(lambda _: mark('queued'), calls[1])])"""
    cell = stop(ray, code, "new", "loop", "old", force=True)
    assert f"still running or queued in Ray: call on {ray.value('repr(old)')}." in cell.stderr
    assert f"when it was asked to: {ray.value('repr(new)')}." in cell.stderr
    assert ray.value("mark('old-go') or ray.get(old.call.remote(os.getpid))") == pid(ray, "old")
    ray.wait_until(lambda: marked(ray, "loop-ended"), "the async call's clean-up")
    assert not marked(ray, "queued")
    ray.wait_until(lambda: not is_alive(pid(ray, "new")), "the cell's actor to end")
    assert is_alive(pid(ray, "loop"))
    ray.run("del old, loop, new, calls")


def test_a_call_that_waits_for_its_argument_does_not_block_its_actor(ray):
    with earlier_task(ray):
        ray.run("old = ray.remote(Plain).remote(); ray.get(old.call.remote(int))")
        stop(ray, "call = old.call.remote(abs, earlier); mark('a'); ray.get(call)", "a")
    assert ray.value("ray.get(old.call.remote(int), timeout=25), ray.kill(old)") == (0, None)


def test_what_no_cancel_reaches_is_named(ray):
    code = """
shared = ray.remote(Plain).options(name='shared').remote(); call = shared.call.remote(until, 'a')
child = ray.get(task(lambda: [task(until, 'b')]))[0]
task(lambda: None, num_returns=0); time.sleep(600)"""
    cell = stop(ray, code, "a", "b").wait_for("num_returns=0")
    assert f"queued in Ray: call on {ray.value('repr(shared)')}." in cell.stderr
    assert ray.value("mark('a-go') or ray.get(shared.call.remote(os.getpid))") == pid(ray, "a")
    assert f"still running in Ray: until (pid {pid(ray, 'b')})" in cell.stderr
    assert ray.value("mark('b-go') or ray.get(child), ray.kill(shared)") == (7, None)


@needs("pyarrow", "pandas")
def test_a_datasets_tasks_are_cancelled(ray):
    rows = "ray.data.from_items([1]).map(lambda row: {'n': until(os.path.join(here, 'a'))})"
    stop(ray, f"import ray.data; here = os.getcwd(); {rows}.take_all()", "a")
    ray.wait_until(lambda: marked(ray, "a-ended"), "the task's clean-up")


def test_after_a_recovery_ray_is_named_and_can_be_started_again(ray):
    ray.run("double = ray.remote(lambda n: 2 * n); ref = double.remote(1); ray.get(ref)")
    after = recover(ray, "force")
    assert "Run ray.init() again" in after.warning
    assert "uses Ray" in after.report
    assert "session of Ray" in after.says_of("ref")
    assert ray.value("start() or ray.get(double.remote(2))") == 4


def test_a_missing_private_name_gives_one_warning_and_leaves_no_hook():
    script = """
import nbcancel, ray
stock = ray.wait, ray.remote_function.RemoteFunction._remote
def is_stock(): return stock == (ray.wait, ray.remote_function.RemoteFunction._remote)
with nbcancel.Session(): print(is_stock())
print(is_stock())
del ray._private.state.GlobalState._get_all_task_events
with nbcancel.Session(): print(is_stock())"""
    done = subprocess.run([*LOOPBACK_ONLY, sys.executable, "-c", script], capture_output=True)
    assert done.stdout.split() == [b"False", b"True", b"True"], done.stderr
    assert done.stderr.count(b"Stop cannot reach into ray") == 1
