"""What an abandoned cell had made is kept aside, as far as it can be."""

from tests.harness.stuck import force, roll_back


def test_what_cannot_be_saved_is_named_and_hangs_nothing(kernel):
    kernel.run(
        """import threading
class Guarded:
    def __getstate__(self):
        with lock: return {}
guarded, rebound, lock = Guarded(), None, threading.Lock()
lock.acquire()"""
    )
    cell = force(kernel, "lock.release(); guarded.x = 1; rebound = threading.Lock()")
    assert "not be saved from it: rebound" in cell.stderr


def test_it_is_freed_when_its_step_leaves_the_list(kernel):
    kernel.run("import gc, nbcancel, weakref\nsession = nbcancel.get_session()")
    roll_back(kernel)
    kernel.run("salvage = weakref.ref(session.steps[-2].salvaged)")
    kernel.run("%reset_devices\nfor _ in range(1000): session.run(int)")
    kernel.run("gc.collect()")
    assert kernel.value("salvage() is None")
