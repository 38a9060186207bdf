import concurrent.futures
import ctypes
import gc
import os
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import nbcancel
from nbcancel.steps import base_session as core_session
from tests.harness.waiting import wait_until
from tests.stress.vitals import MIB, resident_bytes


class Result:
    pass


def fail():
    raise ValueError(Result())


def one_of_each_ending(session):
    """Five hundred steps."""
    for _ in range(494):
        session.run(Result)
    session.run(Result, timeout=3600)
    session.submit(Result).result()
    session.submit(fail).exception()
    session.partial_run(iter, []).cancel()
    with pytest.raises(ValueError):
        session.run(fail)
    with pytest.raises(nbcancel.StepCancelled):
        session.run(lambda: nbcancel.context().start_cancel())


def live_objects():
    gc.collect()
    return gc.get_objects()


def test_100_000_steps_leave_memory_flat_and_no_result_alive(session):
    counts, sizes = [], []
    for rounds in (10, 190):
        for _ in range(rounds):
            one_of_each_ending(session)
        counts.append(len(live_objects()))
        ctypes.CDLL(None).malloc_trim(0)
        sizes.append(resident_bytes(os.getpid()))
    assert sizes[1] - sizes[0] < 8 * MIB  # 90 bytes a step
    assert session.steps[-1].id == 100_000
    assert len(session.steps) == core_session.HISTORY_LENGTH
    # One object a step would be 95,000. Timers that have not run yet hold on to a few hundred.
    assert counts[1] - counts[0] < 9_000
    results = sum(type(item) is Result for item in live_objects())
    assert results <= core_session.KEPT_ERRORS


def test_neither_side_keeps_a_workers_results(session):
    def make():
        import builtins

        made = vars(builtins).setdefault("made", weakref.WeakValueDictionary())
        made[time.monotonic_ns()] = array = np.zeros(10)
        gc.collect()
        return array, len(made), len(gc.get_objects())

    first = session.run(make, device="cpu")[2]
    arrays = [weakref.ref(session.run(make, device="cpu")[0]) for _ in range(200)]
    _, alive, objects = session.run(make, device="cpu")
    assert alive == 1 and objects - first < 200
    assert not any(array() is not None for array in arrays)


def test_a_dead_worker_that_is_still_known_keeps_no_shared_memory(session):
    def shared_maps():
        return Path("/proc/self/maps").read_text().count(" rw-s ")

    session.run(int, device="cpu")
    before, dead = shared_maps(), []
    for _ in range(3):
        dead.append(session.find_device("cpu").pool.home)  # as a handle does
        with pytest.raises(nbcancel.DeviceLost):
            session.run(os._exit, 1, device="cpu")
    wait_until(lambda: gc.collect() >= 0 and shared_maps() <= before)


def test_stopped_background_steps_let_go_of_their_variables(session):
    alive = weakref.WeakSet()

    def work(how):
        local = Result()
        alive.add(local)
        if how == "cancel":
            nbcancel.context().start_cancel()
            nbcancel.checkpoint()
        raise ValueError(how)

    for how in ["cancel"] * 5 + ["oldest"] + ["fail"] * 30:
        concurrent.futures.wait([session.submit(work, how)])
    wait_until(lambda: gc.collect() >= 0 and len(alive) == core_session.KEPT_ERRORS)
    with pytest.raises(RuntimeError, match=r"its error \(ValueError: oldest\)"):
        session.step(6).result()
    with pytest.raises(ValueError, match="fail"):
        session.steps[-1].result()


def test_too_many_unfinished_steps_are_refused_and_none_is_lost(session, monkeypatch):
    monkeypatch.setattr(core_session, "MOST_UNFINISHED", 5)
    go = threading.Event()
    steps = [session.submit(go.wait) for _ in range(5)]
    with pytest.raises(RuntimeError, match="getpid was not started, as 5 steps are unfinished"):
        session.submit(os.getpid)
    session.run(go.set)  # as a cell does, which may be the one that cancels them
    assert [step.result() for step in steps] == [True] * 5
    assert session.submit(os.getpid).result() == os.getpid()
