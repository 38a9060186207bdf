"""Pools after a recovery, which has lost their threads: they work again, and nothing hangs."""

import pytest

from tests.harness.recoveries import needs, recover, recovered

POOLS = """
import concurrent.futures as futures, joblib, multiprocessing.pool, threading, time
forking = multiprocessing.get_context('fork')
pools = dict(
    threads=futures.ThreadPoolExecutor(1), processes=futures.ProcessPoolExecutor(1, forking),
    pool=forking.Pool(1), thread_pool=multiprocessing.pool.ThreadPool(1),
)
done = pools['threads'].submit(abs, -7); done.result()
tasks = [pools[kind].submit(time.sleep, 600) for kind in ('threads', 'processes') for _ in range(5)]
result = pools['pool'].apply_async(time.sleep, [600]); promise = futures.Future()
generators = [
    joblib.Parallel(2, kind, return_as='generator')(joblib.delayed(time.sleep)(600) for _ in 'ab')
    for kind in ('loky', 'threading')
]
with futures.ThreadPoolExecutor() as finished: pass
while not (tasks[0].running() and tasks[5].running()): pass
"""


@pytest.fixture(scope="module", params=["force", "move"])
def after(request, tmp_path_factory):
    with recovered(tmp_path_factory, request.param, POOLS) as after:
        yield after


def test_the_report_names_the_tasks_and_not_the_pools(after):
    assert "ubmit it again" in after.says_of("tasks")
    assert (bool(after.says_of("result")), after.says_of("pools"), after.says_of("done")) == (
        True,
        "",
        "",
    )


@pytest.mark.parametrize("kind", ["threads", "processes", "pool", "thread_pool"])
def test_a_pool_starts_new_workers(after, kind):
    assert after.kernel.value(f"list(pools[{kind!r}].map(abs, [-1, -2]))") == [1, 2]


def test_unfinished_tasks_fail_at_once(after):
    if after.way == "move":
        assert after.kernel.attempt("futures.wait(tasks)").ename == "NameError"
        return
    errors = "{type(task.exception()).__name__ for task in futures.wait(tasks).done}"
    assert after.kernel.value(errors) == {"DeviceLost"}
    assert after.kernel.attempt("result.get()").ename == "DeviceLost"
    assert [after.kernel.attempt(f"next(generators[{n}])").ename for n in (0, 1)] == [
        "DeviceLost"
    ] * 2
    assert not after.kernel.value("promise.done()")


def test_a_finished_task_has_its_result(after):
    assert after.kernel.value("done.result()") == 7


def test_a_librarys_own_pool_is_not_named(after):
    assert "_executor" not in after.report


def test_pools_that_are_not_used_in_between_come_through_several_recoveries(kernel):
    kernel.run(
        "import multiprocessing; from concurrent.futures import ProcessPoolExecutor as Executor\n"
        "pools = [multiprocessing.Pool(1), Executor(1)]; pools[1].submit(int).result()\n"
        "with Executor() as finished: pass"
    )
    reports = [recover(kernel, way).report for way in ("crash", "deep", "deep")]
    assert [report for report in reports if "Not kept" in report or "trouble" in report] == []
    assert kernel.value("[list(pool.map(abs, [-1])) for pool in pools]") == [[1], [1]]


LOADER = """
import torch
def make():
    torch.manual_seed(0)
    return torch.utils.data.DataLoader(range(9), 3, True, num_workers=1, persistent_workers=True)
def epoch(loader): return torch.cat(list(loader)).tolist()
loader = make(); expected = [epoch(loader) for _ in range(4)]
loader = make(); seen = [epoch(loader)]
halfway = iter(torch.utils.data.DataLoader(range(9), num_workers=1, generator=torch.Generator()))
"""


@needs("torch")
def test_a_torch_loader_goes_on_in_the_same_order(kernel):
    kernel.run(LOADER)
    for way, during in (("force", "pass"), ("crash", "epoch(loader)"), ("move", "pass")):
        after = recover(kernel, way, during)
        assert "It starts new ones" in after.says_of("loader")
        assert kernel.run("seen.append(epoch(loader))").text == ""
        if way == "force":
            assert "Make it again" in after.says_of("halfway")
            assert kernel.attempt("next(halfway)").ename == "DeviceLost"
    assert kernel.value("seen == expected")
