import asyncio
import gc
import threading
import weakref

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

import nbcancel
from nbcancel import CancellationManager, Cancelled
from tests.harness.waiting import PATIENCE, wait_until


class ManagerTree(RuleBasedStateMachine):
    """A forest of managers beside a model of it."""

    managers = Bundle("managers")
    callbacks = Bundle("callbacks")

    def __init__(self):
        super().__init__()
        self.parents, self.reasons, self.registered = {}, {}, []

    @rule(target=managers, parent=st.none() | managers)
    def add(self, parent):
        manager = CancellationManager(parent)
        self.parents[manager] = parent
        if parent in self.reasons:
            self.reasons[manager] = self.reasons[parent]
        return manager

    @rule(manager=managers, reason=st.integers())
    def cancel(self, manager, reason):
        manager.start_cancel(reason)
        for other in self.parents:
            ancestor = other
            while ancestor not in (None, manager):
                ancestor = self.parents[ancestor]
            if ancestor is manager:
                self.reasons.setdefault(other, reason)

    @rule(target=callbacks, manager=managers)
    def register(self, manager):
        calls = []
        token = manager.register_callback(lambda: calls.append(manager.is_cancelled))
        assert (token is None) == (manager in self.reasons)
        entry = {"manager": manager, "token": token, "calls": calls, "live": token is not None}
        self.registered.append(entry)
        return entry

    @rule(entry=callbacks)
    def deregister(self, entry):
        entry["manager"].deregister_callback(entry["token"])
        if entry["manager"] not in self.reasons:
            entry["live"] = False

    @invariant()
    def matches_the_model(self):
        for manager in self.parents:
            assert manager.is_cancelled == (manager in self.reasons)
            assert manager.reason == self.reasons.get(manager)
        for entry in self.registered:
            due = entry["live"] and entry["manager"] in self.reasons
            assert entry["calls"] == ([True] if due else [])


TestManagerTree = ManagerTree.TestCase


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_unruly_callbacks_skip_no_other(error, caplog):
    manager, calls = CancellationManager(), []

    def fail():
        raise error("from a callback")

    manager.register_callback(fail)
    manager.register_callback(lambda: manager.start_cancel("again"))
    token = manager.register_callback(lambda: manager.deregister_callback(token))
    manager.register_callback(lambda: calls.append(manager.register_callback(fail)))
    CancellationManager(manager).register_callback(lambda: calls.append("child"))
    gc.collect()
    manager.start_cancel("first")
    assert calls == [None, "child"]
    assert manager.reason == "first"
    assert "from a callback" in caplog.text


def test_deregistering_waits_for_the_running_callback():
    manager, running, release, log = CancellationManager(), threading.Event(), threading.Event(), []

    def callback():
        running.set()
        release.wait(PATIENCE)
        log.append("callback ended")

    def deregister():
        manager.deregister_callback(token)
        log.append("deregistered")

    token = manager.register_callback(callback)
    threading.Thread(target=manager.start_cancel).start()
    running.wait(PATIENCE)
    waiter = threading.Thread(target=deregister)
    waiter.start()
    wait_until(lambda: log or waiter.ident in nbcancel.cancel.state._graph.waits_for)
    release.set()
    waiter.join()
    assert log == ["callback ended", "deregistered"]


def test_callbacks_that_deregister_each_other_do_not_deadlock():
    managers, both_running, tokens = [CancellationManager() for _ in "ab"], threading.Barrier(2), []
    for manager, other in zip(managers, (1, 0), strict=True):

        def callback(other=other):
            both_running.wait(PATIENCE)
            managers[other].deregister_callback(tokens[other])

        tokens.append(manager.register_callback(callback))
    threads = [threading.Thread(target=m.start_cancel, daemon=True) for m in managers]
    for thread in threads:
        thread.start()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
    assert not both_running.broken


def test_a_parent_does_not_keep_idle_children_alive():
    parent = CancellationManager()
    child = CancellationManager(parent)
    child.deregister_callback(child.register_callback(print))
    reference = weakref.ref(child)
    del child
    assert reference() is None


def test_context_nests_and_is_per_thread():
    outer, inner, seen = CancellationManager(), CancellationManager(), []
    with outer:
        with inner:
            assert nbcancel.context() is inner
            thread = threading.Thread(target=lambda: seen.append(nbcancel.context()))
            thread.start()
            thread.join()
            outer.start_cancel("why")
            nbcancel.checkpoint()
        with pytest.raises(Cancelled, match="why"):
            nbcancel.checkpoint()
        with nbcancel.shield():
            nbcancel.checkpoint()
            assert nbcancel.context() is outer
    assert nbcancel.context() is None
    assert seen == [None]


def test_context_is_per_task_and_a_checkpoint_spares_the_loop():
    async def work(manager):
        with manager:
            await asyncio.sleep(0)
            assert nbcancel.context() is manager
            nbcancel.checkpoint()
            return "finished"

    async def main():
        cancelled = CancellationManager()
        cancelled.start_cancel()
        tasks = work(cancelled), work(CancellationManager())
        return await asyncio.gather(*tasks, return_exceptions=True)

    stopped, finished = asyncio.run(main())
    assert isinstance(stopped, asyncio.CancelledError)
    assert finished == "finished"


def test_a_cancelable_function_is_interrupted():
    manager = CancellationManager()

    def spin(first, *, second):
        if first:
            return first + second
        threading.Thread(target=manager.start_cancel).start()
        while True:
            pass

    cancelable = manager.get_cancelable_function(spin)
    assert (cancelable(1, second=2), cancelable.__name__) == (3, "spin")
    for first in (0, 1):
        with pytest.raises(Cancelled):
            cancelable(first, second=0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda manager: CancellationManager("parent"),
        lambda manager: manager.register_callback("parent"),
        lambda manager: manager.deregister_callback("parent"),
        lambda manager: manager.get_cancelable_function("parent"),
    ],
)
def test_bad_arguments_are_named(misuse):
    with pytest.raises(TypeError, match="'parent'"):
        misuse(CancellationManager())
