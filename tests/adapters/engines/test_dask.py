import asyncio
import contextlib

import pytest

import nbcancel
from tests.adapters.ways import WAYS, cancel, in_background
from tests.harness.waiting import wait_until

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def gate(client):
    """Tasks that wait for it keep the only worker thread busy."""
    gate = distributed.Event()
    yield gate
    gate.set()


def scheduled(cluster):
    return {key for key, task in list(cluster.scheduler.tasks.items()) if task.who_wants}


@pytest.mark.parametrize("way", WAYS)
def test_unfinished_futures_are_cancelled_and_the_rest_are_kept(
    cluster, client, gate, session, way
):
    earlier = client.submit(lambda: 1, resources={"absent": 1})
    made = {}

    def submit_and_wait():
        made["finished"] = client.submit(abs, -2, pure=False)
        distributed.wait(made["finished"])
        made["unfinished"] = client.map(lambda _: gate.wait(), range(3), pure=False)
        client.gather(made["unfinished"])

    def save():
        made["saved"] = client.submit(abs, -3, pure=False)

    notes = cancel(way, session, submit_and_wait, save, lambda: "unfinished" in made)
    assert "cannot stop a task that has started" in notes
    assert [future.status for future in made["unfinished"]] == ["cancelled"] * 3
    wait_until(lambda: scheduled(cluster) == {earlier.key, made["finished"].key, made["saved"].key})
    gate.set()
    assert client.gather([made["finished"], made["saved"]]) == [2, 3]
    assert earlier.status == "pending"


def test_a_future_that_an_earlier_step_has_too_is_kept(client, gate, session):
    blocker = client.submit(gate.wait)
    earlier = session.run(client.submit, bool, blocker)
    assert cancel(in_background, session, lambda: client.submit(bool, blocker).result()) == ""
    gate.set()
    assert earlier.result() is True


@pytest.mark.parametrize("call", ["compute", "persist"])
def test_collections_are_cancelled(cluster, client, gate, session, call):
    total = dask.delayed(sum)([dask.delayed(gate.wait)() for _ in range(3)])
    kept = []

    def work():
        kept.append(getattr(total, call)())
        distributed.wait(kept)

    assert "Dask" in cancel(in_background, session, work, is_stuck=lambda: scheduled(cluster))
    wait_until(lambda: not scheduled(cluster))


def test_a_timeout_cancels_only_the_futures_of_its_block(client, gate, session):
    def work():
        outside = client.submit(gate.wait, pure=False)
        with contextlib.suppress(nbcancel.DeadlineExceeded), nbcancel.timeout(1):
            inside = client.submit(gate.wait, pure=False)
            inside.result()
        return outside.status, inside.status

    assert session.run(work) == ("pending", "cancelled")


def test_an_async_clients_futures_are_cancelled(cluster, session):
    futures = []

    async def work():
        async with distributed.Client(cluster.scheduler_address, asynchronous=True) as client:
            with contextlib.suppress(nbcancel.DeadlineExceeded), nbcancel.timeout(0.5):
                futures.append(client.submit(int, resources={"absent": 1}))
                await futures[0]
            while futures[0].status == "pending":
                await asyncio.sleep(0.005)
            return futures[0].status

    assert session.run(work) == "cancelled"
