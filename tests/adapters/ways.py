"""The ways to cancel a call that is stuck, each of which checks what the work sees."""

import threading

import nbcancel
from nbcancel.cancel.delivery.interrupts import top_frame
from tests.harness.waiting import PATIENCE, wait_until

_STILL_LOOKS = 12


class Work:
    """Calls ``fn``, records what comes out of it, and then calls ``clean_up`` in the handler."""

    def __init__(self, fn, clean_up=None, is_stuck=None):
        self.fn = fn
        self.clean_up = clean_up or (lambda: None)
        self.is_stuck = is_stuck or (lambda: True)
        self.thread_id = None
        self.step = None
        self.seen = []

    def __call__(self):
        self.thread_id = threading.get_ident()
        try:
            self.seen.append(self.fn())
        except BaseException as error:
            self.seen.append(error)
            self.clean_up()
            self.seen.append("cleaned up")
            raise

    def wait_until_stuck(self):
        places = []

        def stays_put():
            frame = top_frame(self.thread_id)
            places.append(frame and (frame, frame.f_lasti))
            return frame and places[-_STILL_LOOKS:] == [places[-1]] * _STILL_LOOKS

        wait_until(lambda: self.seen or (self.is_stuck() and stays_put()), "the call to block")
        places.clear()

    def check(self, circumstances=""):
        kinds = [type(seen) for seen in self.seen]
        assert kinds == [nbcancel.Cancelled, str], f"{self.seen} {circumstances}"
        assert self.seen[0].__context__ is None, repr(self.seen[0].__context__)


def _when_stuck(work, action):
    def wait_and_act():
        work.wait_until_stuck()
        action()

    thread = threading.Thread(target=wait_and_act)
    thread.start()
    return thread


def announce_when_stuck(text):
    """Print ``text`` once the calling thread is blocked. For cells."""
    work = Work(None)
    work.thread_id = threading.get_ident()
    _when_stuck(work, lambda: print(text, flush=True))


def _running_step(session):
    return [step for step in session.steps if step.name == "work"][-1]


def on_this_thread(session, work):
    presser = _when_stuck(work, lambda: _running_step(session).cancel())
    try:
        session.run(work, name="work")
    except nbcancel.StepCancelled:
        return _running_step(session)
    finally:
        presser.join()
    raise AssertionError(f"the work was not cancelled: {work.seen}")


def in_background(session, work):
    step = session.submit(work, name="work")
    work.wait_until_stuck()
    return cancel_and_wait(step)


def in_own_thread(session, work):
    def start_and_join():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    step = session.submit(start_and_join, name="work")
    work.wait_until_stuck()
    return cancel_and_wait(step)


def as_cancelable_function(session, work):
    manager = nbcancel.CancellationManager()
    presser = _when_stuck(work, manager.start_cancel)

    def call():
        try:
            manager.get_cancelable_function(work)()
        except nbcancel.Cancelled:
            return
        raise AssertionError(f"the work was not cancelled: {work.seen}")

    session.run(call, name="work")
    presser.join()
    return _running_step(session)


WAYS = [on_this_thread, in_background, in_own_thread, as_cancelable_function]


def cancel_and_wait(step):
    step.cancel()
    wait_until(step.done, f"{step} to end", PATIENCE)
    assert step.state == "cancelled"
    return step


def cancel(way, session, fn, clean_up=None, is_stuck=None):
    """Cancel ``fn()`` once it is stuck, check that it got one plain Cancelled; return the notes."""
    work = Work(fn, clean_up, is_stuck)
    step = way(session, work)
    work.check(f"{way.__name__}: {step.notes}")
    return " ".join(note for note in step.notes if "did not stop at once" not in note)
