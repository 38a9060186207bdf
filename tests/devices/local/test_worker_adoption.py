"""A fork of the caller goes on with its workers, as a kernel's snapshot does after a force."""

import subprocess
import sys
import textwrap

import pytest

from tests.devices.support import start_script

SCRIPT = """
import os, signal, threading, traceback
from pathlib import Path
import nbcancel, numpy as np
from nbcancel._util import Recovery, Stage, participants
from tests.devices import work
from tests.harness.waiting import wait_until

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
session = nbcancel.Session()

def once(name):
    with open("runs", "a") as file:
        print(name, file=file)
    work.wait_for(name)
    os.write(1, b"from %s\\n" % name.encode())  # in one piece, as workers print at once
    return np.full(100_000, len(name))

def runs():
    return sorted(Path("runs").read_text().split()) if Path("runs").exists() else []

def submit(name):
    return session.submit(once, name, device="cpu")

{before}
ended, alive = os.pipe()
kept = wait_until(lambda: (fds := participants.before_snapshot()) is not None and {{0, *fds}})
kept |= {{1, 2, ended}}
if participants.fork_snapshot():
{abandoned}
    {before_recovery}
    os.kill(os.getpid(), signal.SIGKILL)
null = os.open(os.devnull, os.O_RDONLY)
for fd in set(map(int, os.listdir("/proc/self/fd"))) - kept - {{null}}:
    os.dup2(null, fd)
os.read(ended, 1)
signal.alarm(90)
for stage in Stage:
    participants.after_recovery(Recovery(restarts=False), stage)
{after}
assert session.run(abs, -1, device="cpu") == 1
session.reset_devices()
session.close()
print("went on")
"""


@pytest.fixture(
    params=["participants.before_recovery(Recovery(False))", "pass"], ids=["warned", "cut-off"]
)
def roll_back(request, tmp_path):
    def run(before, abandoned, after):
        code = SCRIPT.format(
            before=textwrap.dedent(before),
            abandoned=textwrap.indent(textwrap.dedent(abandoned), "    "),
            before_recovery=request.param,
            after=textwrap.dedent(after),
        )
        with start_script(tmp_path, code) as script:
            out, err = script.communicate()
        assert out.endswith("went on\n"), err
        return out, err

    return run


def test_running_queued_and_finished_jobs_each_run_once_and_deliver(roll_back):
    out, _ = roll_back(
        before="""
        home = session.run(os.getpid, device="cpu")
        handle = session.run(work.Resident, device="cpu")
        names = ["a", "bb", "ccc", "dddd", "never"]
        steps = [submit(name) for name in names]
        wait_until(lambda: len(runs()) == 2)
        """,
        abandoned="""
        steps[4].cancel()
        wait_until(steps[4].done)
        Path("a").touch()
        steps[0].result()
        wait_until(lambda: len(runs()) == 3)
        pool = session.find_device("cpu").pool
        wait_until(lambda: not any(worker.process.state.is_in_message for worker in pool.workers))
        assert session.run(next, handle, device="cpu") == 0
        """,
        after="""
        for name in names:
            Path(name).touch()
        assert [step.result()[0] for step in steps[:4]] == [1, 2, 3, 4]
        wait_until(steps[4].cancelled)
        assert runs() == names[:4]
        assert session.run(lambda g: (os.getpid(), next(g)), handle, device="cpu") == (home, 1)
        """,
    )
    assert sorted(out.splitlines()[:-1]) == ["from a", "from bb", "from ccc", "from dddd"]


def test_what_the_abandoned_cell_started_ends_and_older_steps_can_be_forced(roll_back):
    _, err = roll_back(
        before="""
        handle = session.run(work.Resident, device="cpu")
        old = session.submit(work.hold_gil, "old", device="cpu")
        work.wait_for("old")
        """,
        abandoned="""
        session.submit(lambda _: work.spin("on_home"), handle, device="cpu")
        session.submit(work.spin, "on_new", device="cpu")
        work.wait_for("on_home"), work.wait_for("on_new")
        """,
        after="""
        from tests.harness.waiting import wait_until_gone
        wait_until_gone(*(int(Path(name).read_text()) for name in ("on_home", "on_new")))
        assert old.state == "running"
        old.cancel(force=True)
        wait_until(old.cancelled)
        """,
    )
    assert (
        "was ended when a cell crashed or was forced to stop. Your variables are kept, except"
        in err
    )


def test_a_reset_in_the_abandoned_cell_stands(roll_back):
    _, err = roll_back(
        before="""
        handle = session.run(work.Resident, device="cpu")
        step = submit("a")
        wait_until(runs)
        """,
        abandoned="session.reset_devices()",
        after="""
        wait_until(step.cancelled)
        assert runs() == ["a"]
        """,
    )
    assert "ended during the stopped cell. Your variables are kept, except" in err


def test_a_noted_reply_borrows_from_no_memoryview():
    """CPython crashes when it collects a memoryview in one cycle with a buffer that it has lent."""
    program = """if True:
        import gc
        from types import SimpleNamespace
        from nbcancel.devices.wire.channel import Packet
        from nbcancel.devices.client.job_journal import JournalEntry

        entry, cycle = JournalEntry(), [memoryview(bytearray(9))]
        entry.journal = SimpleNamespace(write=lambda *event: cycle.append(event))
        entry.replied(1, Packet(b"", cycle[:1]))
        cycle.append(cycle)
        del entry, cycle
        gc.collect()
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
