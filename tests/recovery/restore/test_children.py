"""An earlier cell's child process gives its true status after a recovery, and its pipes go on."""

import pytest

from tests.harness.recoveries import RESTARTS, ROLLBACKS, recover, recovered
from tests.harness.stuck import START_A_THREAD

JOBS = """
import multiprocessing, os, subprocess, sys, time
from subprocess import PIPE
forking = multiprocessing.get_context('fork')
def job(gate, then):
    return subprocess.Popen(f'until [ -e {gate} ]; do sleep .02; done; {then}', shell=True)
def work(gate, then=int):
    while not os.path.exists(gate): time.sleep(0.02)
    then(); sys.exit(4)
def started(*args):
    (process := forking.Process(target=work, args=args)).start()
    return process
def go(gate): open(gate, 'w').close()
late, early, awaited, polled = (job(gate, 'exit 3') for gate in ('late', *['early'] * 3))
killed = job('never', '')
process, joined = started('process'), started('early')
receiver, sender = forking.Pipe(); sending = started('send', lambda: sender.send(bytes(10**6)))
# Last, or the forks would hold their pipes open.
pipes = dict(shell=True, stdin=PIPE, stdout=PIPE)
talker = subprocess.Popen('printf "one\\ntwo\\n"; cat; seq 100000', **pipes, text=True)
talker.stdout.readline()
heard = subprocess.Popen('echo one; cat', **pipes, bufsize=0)
"""
DURING = """
go('early'); awaited.wait(); joined.join(); heard.stdout.readline()
while polled.poll() is None: time.sleep(0.01)
os.waitid(os.P_PID, early.pid, os.WEXITED | os.WNOWAIT)
"""


class TestJobs:
    @pytest.fixture(scope="class", params=ROLLBACKS + RESTARTS)
    @classmethod
    def after(cls, request, tmp_path_factory):
        with recovered(tmp_path_factory, request.param, JOBS, DURING) as after:
            yield after

    @pytest.fixture
    def kernel(self, after):
        return after.kernel

    def test_one_that_runs_on_is_waited_for(self, kernel):
        assert kernel.attempt("late.wait(0.01)").ename == "TimeoutExpired"
        assert kernel.value("late.poll(), go('late'), late.wait()") == (None, None, 3)

    def test_one_that_ended_during_the_cell_has_its_status_whoever_took_it(self, kernel):
        assert kernel.value("early.poll(), awaited.wait(), polled.poll()") == (3, 3, 3)

    def test_one_can_be_killed(self, kernel):
        assert kernel.value("killed.kill(), killed.wait()")[1] == -9

    def test_a_process_can_be_joined(self, kernel):
        kernel.run("assert process.is_alive(); go('process'); process.join(60); joined.join()")
        assert kernel.value("process.exitcode, joined.exitcode, process.is_alive()") == (
            4,
            4,
            False,
        )

    def test_pipes_go_on_with_what_had_been_read_ahead(self, kernel):
        kernel.run(
            "talker.stdin.write('three\\n'); talker.stdin.close(); said = talker.stdout.read()"
        )
        assert kernel.value("said.split()[:3], said.split()[-1], talker.wait()") == (
            ["two", "three", "1"],
            "100000",
            0,
        )

    def test_a_child_that_sends_much_finishes(self, kernel):
        assert kernel.value("go('send'), len(receiver.recv()), sending.join()")[1] == 10**6

    def test_a_pipe_that_the_cell_read_from_is_named_and_raises(self, after):
        if after.way != "deep":  # which abandons nothing
            assert after.says_of("heard")
            assert after.kernel.attempt("heard.stdout.readline()").status == "error"
        else:
            assert after.kernel.value("heard.communicate(b'two')") == (b"two", None)

    def test_nothing_else_is_named(self, after):
        names = "late early awaited killed talker process receiver sending"
        assert [name for name in names.split() if after.says_of(name)] == []


SHARED = """
import multiprocessing, os
forking = multiprocessing.get_context('fork')
manager = forking.Manager(); shared = manager.dict(before=1)
queue, taken = forking.Queue(), forking.Queue(); queue.put(1); taken.put(1)
while queue.empty() or taken.empty(): pass
if not (bare := os.fork()): os._exit(5)
"""


@pytest.mark.parametrize("way", ROLLBACKS)
def test_managers_queues_and_bare_forks_go_on_after_a_late_load(start_kernel, way):
    kernel = start_kernel(load=False)
    kernel.run(f"{START_A_THREAD}%load_ext nbcancel")
    kernel.run(SHARED)
    after = recover(kernel, way, "shared['during'] = 2; taken.get()")
    assert [name for name in ("manager", "shared", "queue", "taken") if after.says_of(name)] == [
        "taken"
    ]
    kernel.run("shared['after'] = 3; queue.put(2); manager.list()")
    assert kernel.value("list(shared), queue.get(), queue.get()") == (
        ["before", "during", "after"],
        1,
        2,
    )
    assert kernel.value("os.waitstatus_to_exitcode(os.waitpid(bare, 0)[1])") == 5
    assert kernel.attempt("os.waitpid(bare, 0)").ename == "ChildProcessError"
    assert kernel.value("manager.shutdown(), multiprocessing.active_children()") == (None, [])


def test_a_lock_of_multiprocessing_and_a_job_of_asyncio_are_not_waited_for_in_vain(kernel):
    kernel.run(
        "import asyncio, multiprocessing; lock = multiprocessing.Lock()\n"
        "job = await asyncio.create_subprocess_shell('cat; exit 3', stdin=-1, stdout=-1)"
    )
    assert "Not kept" not in recover(kernel, "crash", "lock.acquire()").report
    assert kernel.value("lock.acquire(block=False)")
    assert kernel.run("await job.communicate(b'7'), job.returncode").result == "((b'7', None), 3)"


def test_a_status_that_nobody_has_seen_raises(kernel):
    kernel.run("import ctypes, subprocess; job = subprocess.Popen('exit 3', shell=True)")
    recover(kernel, "crash", "ctypes.CDLL(None).waitpid(job.pid, None, 0)")
    assert kernel.attempt("job.wait()").ename == "DeviceLost"
