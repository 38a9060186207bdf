"""With ``NBCANCEL_LOG=FILE`` each process says what it decided, and none gives a value away."""

import re
from types import SimpleNamespace

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, SEGFAULTS, crash, force, roll_back

MARKER = "s3cr3t"
PRELUDE = f"""
import nbcancel, os
class Refuses:
    def __reduce__(self): raise ValueError({MARKER!r})
"""
# The first line of a cell is also the name of its step.
FIRST_LINE = f"held = {MARKER!r}"
PID, LAST_STEP = "os.getpid()", "nbcancel.get_session().steps[-2].id"


class Episode:
    """The lines that are logged from now on. Use it as a block around what causes them."""

    def __init__(self, kernel):
        self._kernel, self._path = kernel, kernel.folder / "log"
        self._start, self._end = len(self._path.read_text()), None

    def __enter__(self):
        self.old_pid, step = self._kernel.value(f"{PID}, {LAST_STEP}")
        #: The id of the block's first step.
        self.step = step + 2
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.new_pid = self._kernel.value(PID)  # which waits for a fresh interpreter
            self._end = len(self._path.read_text())

    def said(self, pid, *patterns):
        """Check that the process has logged a line for each pattern, in this order."""
        text = self._path.read_text()[self._start : self._end]
        lines = iter(re.findall(rf"(?m)^[\d:.]+ \[{pid}\] [\w.]+: (.*)", text))
        for pattern in patterns:
            assert any(re.search(pattern, line) for line in lines), f"[{pid}] {pattern}:\n{text}"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """One notebook's log of each way to end a cell, with the marker in all of them."""
    with shared_kernel(tmp_path_factory, env={"NBCANCEL_LOG": "log"}) as kernel:
        kernel.run(PRELUDE)
        with Episode(kernel) as stop:
            cell = kernel.start_stuck(f"{FIRST_LINE}\nwhile True: pass", stop_on_error=False)
            kernel.stop()
            cell.wait()
        with Episode(kernel) as rollback:
            force(kernel, f"{FIRST_LINE} * 2; made = Refuses()", FREES_THE_GIL)
        with Episode(kernel) as held_gil:
            force(kernel, FIRST_LINE, HOLDS_THE_GIL)
        with Episode(kernel) as crashed:
            crash(kernel, f"{FIRST_LINE}; {SEGFAULTS}")
        supervisor = kernel.pid

        kernel.run("%%step\nworker, supervisor = os.getpid(), os.getppid(); resident = Refuses()")
        with Episode(kernel) as forced_step:
            cell = kernel.start_stuck(f"%%step\n{FIRST_LINE}\n{FREES_THE_GIL}", stop_on_error=False)
            kernel.stop()
            cell.wait_for_advice()
            kernel.stop_again()
            cell.wait()
        forced_step.worker, forced_step.supervisor = kernel.value("worker, supervisor")

        kernel.run("%config NbCancel.snapshot = 'off'")
        with Episode(kernel) as restart:
            force(kernel, f"{FIRST_LINE}; refuses = Refuses()", FREES_THE_GIL)
        kernel.run("unsaved = Refuses()")
        with Episode(kernel) as deep_reset:
            deep_reset.cell = kernel.run(f"{FIRST_LINE}\n%reset_devices --deep --yes")
    return SimpleNamespace(
        stop=stop,
        rollback=rollback,
        held_gil=held_gil,
        crashed=crashed,
        supervisor=supervisor,
        forced_step=forced_step,
        restart=restart,
        deep_reset=deep_reset,
        text=(kernel.folder / "log").read_text(),
    )


def test_a_stop_tells_the_press_and_how_the_step_ended(log):
    it = log.stop
    it.said(it.old_pid, rf"press for step {it.step}\b", rf"step {it.step} .*ended: cancelled")


def test_before_a_rollback_the_kernel_tells_the_fork_the_presses_and_the_handover(log):
    it = log.rollback
    it.said(
        it.old_pid,
        rf"forked snapshot {it.new_pid}\b",
        *[rf"press for step {it.step}\b"] * 2,
        rf"step {it.step} is stuck: handing over to snapshot {it.new_pid}$",
    )


def test_the_snapshot_tells_the_rollback_and_what_it_salvaged(log):
    it = log.rollback
    it.said(
        it.new_pid,
        rf"step {it.step} is stuck: rollback",
        "rolled back",
        r"salvaged \['held'\], but not \['made'\]",
    )


def test_the_supervisor_tells_the_presses_that_a_held_gil_hides_and_the_succession(log):
    it = log.held_gil
    calls, ends = rf"calling on snapshot {it.new_pid}$", rf"ending kernel {it.old_pid}$"
    it.said(log.supervisor, "press", "press", calls, ends)
    it.said(it.new_pid, "GIL is held", "rolled back")


def test_a_crash_tells_the_status_and_the_rollback(log):
    it = log.crashed
    it.said(log.supervisor, rf"kernel {it.old_pid} has ended with status -11")
    it.said(it.new_pid, "has lost its kernel", "rolled back")


def test_a_force_with_no_snapshot_tells_why_it_restarts_and_what_it_loses(log):
    it = log.restart
    it.said(
        it.old_pid,
        rf"step {it.step} is stuck: restarting, as .*snapshot",
        r"refuses.* ValueError",
        r"restarting; lost .*'refuses'",
    )


def test_a_deep_reset_tells_that_it_is_why_the_kernel_restarts(log):
    log.deep_reset.said(log.deep_reset.old_pid, "deep reset", "restarting")


def test_a_deep_reset_tells_what_it_loses(log):
    it = log.deep_reset
    it.said(it.old_pid, r"unsaved.* ValueError", r"restarting; lost .*'unsaved'")


@pytest.mark.parametrize("episode", ["restart", "deep_reset"])
def test_the_fresh_interpreter_tells_that_it_has_the_variables(log, episode):
    it = getattr(log, episode)
    it.said(it.new_pid, "fresh interpreter is up", "loaded the variables")


def test_for_a_forced_step_the_kernel_tells_the_kill_and_the_loss(log):
    it = log.forced_step
    it.said(
        it.old_pid,
        *[rf"press for step {it.step}\b"] * 2,
        rf"killing worker {it.worker}: step {it.step} is forced",
        rf"lost worker {it.worker}\b.*resident",
    )


def test_for_a_forced_step_the_worker_tells_that_it_heard_the_stop(log):
    log.forced_step.said(log.forced_step.worker, "told to stop")


def test_for_a_forced_step_the_workers_supervisor_tells_the_kill(log):
    it = log.forced_step
    it.said(it.supervisor, rf"worker {it.worker}\b.*asked")


def test_no_value_no_line_of_a_cell_and_no_errors_message_is_logged(log):
    assert MARKER in log.deep_reset.cell.stderr  # so it did pass through our hands
    assert [line for line in log.text.splitlines() if MARKER in line] == []


class TestAPathThatCannotBeWritten:
    @pytest.fixture(scope="class")
    @classmethod
    def cells(cls, tmp_path_factory):
        options = {"load": False, "env": {"NBCANCEL_LOG": "no such folder/log"}}
        with shared_kernel(tmp_path_factory, **options) as kernel:
            # Python itself must not be what hides a repeat.
            kernel.run("import warnings; warnings.simplefilter('always', RuntimeWarning)")
            yield [
                kernel.run("%load_ext nbcancel"),
                kernel.attempt("%%step\nx = 1"),
                roll_back(kernel),
                kernel.attempt("%reset_devices --deep --yes"),
                kernel.attempt("%%step\nx + 1"),
            ]

    def test_it_warns_once(self, cells):
        kernel = cells[0].kernel
        told = [cell.stderr for cell in (*cells, kernel.strays)]
        assert "".join(told).count("NBCANCEL_LOG is ignored") == 1

    def test_it_harms_nothing(self, cells):
        assert [cell.ename for cell in cells] == [None, None, "DeadlineExceeded", None, None]
        assert cells[-1].result == "2"
