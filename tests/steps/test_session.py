import asyncio
import concurrent.futures
import socket
import threading
import weakref

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

import nbcancel
from nbcancel import Cancelled, DeadlineExceeded, Queue, Session, SessionClosed, StepCancelled
from tests.harness.waiting import PATIENCE, wait_until


def spin():
    while True:
        pass


class StepStates(RuleBasedStateMachine):
    """Steps that wait for orders, beside a model of the states that they may be in."""

    steps = Bundle("steps")

    def __init__(self):
        super().__init__()
        self.session = Session()
        self.expected, self.orders, self.may_stop = {}, {}, {}

    @rule(target=steps)
    def submit(self):
        orders, may_stop, began = Queue(), threading.Event(), threading.Event()

        def work():
            try:
                began.set()
                return 1 / orders.get()
            except Cancelled:
                may_stop.wait()
                raise

        step = self.session.submit(work)
        began.wait(PATIENCE)
        self.expected[step], self.orders[step], self.may_stop[step] = "running", orders, may_stop
        return step

    @rule(step=steps, order=st.sampled_from([0, 1]))
    def finish(self, step, order):
        if self.expected[step] == "running":
            self.orders[step].put(order)
            self.ends(step, "done" if order else "failed")
        elif self.expected[step] == "cancelling":
            self.may_stop[step].set()
            self.ends(step, "cancelled")

    @rule(step=steps, force=st.booleans())
    def cancel(self, step, force):
        assert step.cancel(force) == (self.expected[step] not in ("done", "failed", "timed_out"))
        if self.expected[step] in ("running", "cancelling"):
            self.expected[step] = "cancelling"
            if force:
                self.ends(step, "cancelled")

    @rule(target=steps)
    def time_out(self):
        step = self.session.submit(Queue().get, timeout=0.001)
        self.ends(step, "timed_out")
        return step

    def ends(self, step, state):
        concurrent.futures.wait([step], PATIENCE)
        self.expected[step] = state

    @invariant()
    def matches_the_model(self):
        assert self.session.steps == list(self.expected)
        for step, state in self.expected.items():
            assert step.state == state
            assert step.done() == (state not in ("running", "cancelling"))
            assert step.cancelled() == (state == "cancelled")

    def teardown(self):
        for event in self.may_stop.values():
            event.set()
        self.session.close()
        assert all(step.done() for step in self.expected)


TestStepStates = StepStates.TestCase


def test_run_uses_the_calling_thread_and_submit_another(session):
    assert session.run(threading.get_ident) == threading.get_ident()
    assert session.submit(threading.get_ident).result() != threading.get_ident()
    assert session.map(abs, iter([-1, 2, -3]), device="kernel") == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        session.run(divmod, 1, 0)
    assert [step.state for step in session.steps] == ["done", "done", "done", "failed"]


@pytest.mark.parametrize("how", ["run", "submit"])
def test_a_session_works_again_after_timeouts(session, how):
    def call(fn, **options):
        outcome = getattr(session, how)(fn, **options)
        return outcome.result() if how == "submit" else outcome

    queue = Queue(10)
    for _ in range(2):
        with pytest.raises(DeadlineExceeded, match="10 ms"):
            call(queue.get, timeout="10ms")
    queue.put(37)
    assert call(queue.get) == 37


def test_no_cancelled_waiter_eats_an_item(session):
    queue, got = Queue(), []
    for item in range(300):
        waiters = [session.submit(queue.get), session.submit(queue.get)]
        waiters[0].cancel()
        queue.put(item)
        waiters[item % 2].cancel()
        wait_until(lambda: any(w.state == "done" for w in waiters) or all(map(done, waiters)))  # noqa: B023
        waiters[1].cancel()
        concurrent.futures.wait(waiters, PATIENCE)
        got += [waiter.result() for waiter in waiters if waiter.state == "done"]
        got += [queue.get_nowait() for _ in range(queue.qsize())]
    assert got == list(range(300))


def done(step):
    return step.done()


def test_a_cancelled_put_adds_nothing_and_a_join_can_be_cancelled(session):
    queue = Queue(1)
    queue.put("first")
    for wait in (lambda: queue.put("second"), queue.join):
        with pytest.raises(DeadlineExceeded):
            session.submit(wait, timeout=0.01).result()
    assert (queue.get(), queue.empty()) == ("first", True)


def test_timeouts_default_override_and_nest():
    with Session(timeout=0.02) as session:
        with pytest.raises(DeadlineExceeded):
            session.run(spin)
        assert session.run(threading.Event().wait, 0.1, timeout=0) is False
        with pytest.raises(DeadlineExceeded, match="outer"):
            session.run(lambda: session.run(spin, timeout="1h"), name="outer")


def test_cancelling_one_step_leaves_the_others(session):
    queue = Queue()
    other, victim = session.submit(queue.get), session.submit(spin, name="victim")
    victim.cancel()
    with pytest.raises(StepCancelled, match="victim"):
        victim.result()
    queue.put(1)
    assert other.result() == 1


def test_a_result_timeout_limits_only_the_wait(session):
    step = session.submit(Queue().get)
    with pytest.raises(TimeoutError, match="still"):
        step.result(timeout=0.01)
    with pytest.raises(DeadlineExceeded), nbcancel.timeout(0.01):
        step.result()
    assert not step.manager.is_cancelled


def test_stopping_a_waiter_stops_what_it_waits_on_and_nothing_else(session):
    awaited, background = session.submit(Queue().get), []

    def wait():
        background.append(session.submit(Queue().get))
        awaited.result()

    waiter = session.submit(wait)
    wait_until(lambda: awaited._wakeups)
    waiter.cancel()
    concurrent.futures.wait([waiter], PATIENCE)
    assert (waiter.state, awaited.state) == ("cancelled", "cancelled")
    assert not background[0].manager.is_cancelled


def test_steps_are_awaitable_and_coroutines_are_steps(session):
    async def main():
        assert await session.submit(abs, -1) == 1
        assert session.run(asyncio.sleep, 0, "slept") == "slept"
        with pytest.raises(DeadlineExceeded):
            await session.submit(asyncio.sleep, 600, timeout=0.01)
        step = session.submit(spin)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(step, 0.01)
        assert step.state == "cancelled"
        with pytest.raises(StepCancelled):
            await step

    asyncio.run(main())


def test_a_partial_run_is_one_step(session):
    def add(first):
        second = yield "ready"
        third = yield first + second
        return first + second + third

    staged = session.partial_run(add, 1)
    assert (staged.send(None), staged.send(2), staged.state) == ("ready", 3, "running")
    with pytest.raises(StopIteration):
        staged.send(4)
    assert (staged.result(), session.steps) == (7, [staged])
    assert session.partial_run(add, 1).send(2) == 3


def test_cancelling_a_partial_run_unwinds_it_alone(session):
    unwound = []

    def echo(name):
        try:
            value = None
            while True:
                value = yield value
        finally:
            unwound.append(name)

    victim, other = session.partial_run(echo, "victim"), session.partial_run(echo, "other")
    late = session.partial_run(echo, "late", timeout=0.01)
    victim.send(1), other.send(1)
    victim.cancel()
    with pytest.raises(StepCancelled):
        victim.send(2)
    with pytest.raises(DeadlineExceeded):
        late.result()
    assert (unwound, other.send(2)) == (["victim"], 2)


def test_close_cancels_everything_and_refuses_more():
    session = Session()
    steps = [session.submit(spin), session.submit(Queue().get)]
    session.close()
    session.close()
    assert [step.state for step in steps] == ["cancelled", "cancelled"]
    with pytest.raises(SessionClosed):
        session.run(print)


def test_a_run_that_races_with_close_is_never_left_running():
    for _ in range(30):
        session, steps = Session(), []

        def submit(session=session, steps=steps):
            with pytest.raises(SessionClosed):
                while True:
                    steps.append(session.submit(Queue().get))

        thread = threading.Thread(target=submit)
        thread.start()
        wait_until(lambda steps=steps: steps)
        session.close()
        thread.join()
        assert {step.state for step in steps} == {"cancelled"}


def test_close_leaves_a_blocked_thread_behind_and_says_so(capsys):
    session, woke, (ours, theirs) = Session(grace=0.05), [], socket.socketpair()

    def receive():
        try:
            theirs.send(b"!")
            theirs.recv(1)
        except Cancelled:
            woke.append("with Cancelled")

    with ours, theirs:
        step = session.submit(receive)
        ours.recv(1)
        wait_until(lambda: is_blocked(f"nbcancel-step-{step.id}"))
        session.close()
        assert (step.state, woke) == ("cancelled", [])
        assert "left behind" in capsys.readouterr().err
        ours.send(b"!")
        assert wait_until(lambda: woke) == ["with Cancelled"]


def is_blocked(thread_name):
    (thread,) = (thread for thread in threading.enumerate() if thread.name == thread_name)
    with open(f"/proc/self/task/{thread.native_id}/wchan") as waiting_in:
        return waiting_in.read().startswith(("unix_", "sk_", "wait_woken"))


def test_finished_steps_keep_no_result_alive(session):
    class Big:
        pass

    reference = weakref.ref(session.submit(Big).result())
    wait_until(lambda: reference() is None, "the result to be freed")
    assert session.steps[0].state == "done"
    with pytest.raises(RuntimeError, match="its result was freed"):
        session.steps[0].result()
    for _ in range(1100):
        session.run(int)
    assert len(session.steps) == 1000


def test_track_reports_progress_and_checkpoints(session):
    def work():
        for item in nbcancel.track(range(10)):
            if item == 3:
                with nbcancel.shield():
                    nbcancel.context().start_cancel()

    step = session.submit(work)
    concurrent.futures.wait([step], PATIENCE)
    assert (step.state, step.progress) == ("cancelled", (3, 10))
    manager, items = nbcancel.CancellationManager(), iter(range(3))
    with manager, pytest.raises(Cancelled):
        for _ in nbcancel.track(items):
            manager.start_cancel()
    assert list(items) == [1, 2]
    with pytest.raises(TypeError, match="total must be a number of items, but is 'many'"):
        nbcancel.track([], total="many")


def test_bad_input_is_named_and_the_session_goes_on(session):
    with pytest.raises(ValueError, match=r"'tpu'.*kernel.*cpu"):
        session.run(int, device="tpu")
    with pytest.raises(ValueError, match="negative"):
        session.submit(int, timeout=-1)
    with pytest.raises(TypeError, match="callable"):
        session.run(3)
    with pytest.raises(TypeError, match="generator"):
        session.partial_run(int).send()
    with pytest.raises(ValueError, match=r"no step 9.*: 1$"):
        session.step(9)
    assert session.run(int) == 0
