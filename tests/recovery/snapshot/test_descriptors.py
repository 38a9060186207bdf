"""A rollback closes each descriptor whose owner it has replaced, and no other."""

import os
import re
from pathlib import Path

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import roll_back
from tests.stress import vitals

PRELUDE = """
import concurrent.futures, multiprocessing, os, socket, subprocess, threading, time, zmq
from ipykernel.heartbeat import Heartbeat
forking = multiprocessing.get_context('fork')
"""
THREADS_AND_A_SUBPROCESS = """
cat = subprocess.Popen('cat', stdin=subprocess.PIPE, stdout=subprocess.PIPE)
threading.Thread(target=lambda: (print(1, flush=True), time.sleep(600)), daemon=True).start()
concurrent.futures.ThreadPoolExecutor().submit(print, 'ready', flush=True).result()
"""
POOLS = """
pool, executor = forking.Pool(1), concurrent.futures.ProcessPoolExecutor(1, forking)
print(pool.apply(str, ['rea']) + executor.submit(str, 'dy').result())
"""
# A forked child connects to the kernel for each thing that it prints. This one never hangs up.
CHILD_IN_MID_PRINT = """
def child():
    zmq.Socket.close = lambda *args: time.sleep(600)
    print('ready', end='', flush=True)
(process := forking.Process(target=child, daemon=True)).start()
"""
SLOW_HEARTBEAT = """
Heartbeat.run = lambda self, run=Heartbeat.run: (time.sleep(0.1), run(self))
print('ready')
"""
# After a worker has imported something, a thread asks the fork server to import it too.
SLOW_IMPORT_AHEAD = """
def send_fds(*args, real=socket.send_fds):
    if threading.current_thread().name == 'nbcancel-imports':
        open('importing', 'w').close()
        time.sleep(600)
    return real(*args)
socket.send_fds = send_fds
"""
USES = {
    "large output": "print('x' * 10**6, 'ready')",
    "threads and a subprocess": THREADS_AND_A_SUBPROCESS,
    "process pools": POOLS,
    "child in mid-print": CHILD_IN_MID_PRINT,
    "slow heartbeat": SLOW_HEARTBEAT,
}
# A child goes on after a rollback, and so do its pipes until it is ended.
ENDS = {
    "threads and a subprocess": "cat.communicate()",
    "child in mid-print": "process.kill(); process.join(); process.close()",
}


def placeholders(kernel):
    """How many numbers are kept taken for descriptors that were cut off."""
    count = 0
    for info in Path(f"/proc/{kernel.value('os.getpid()')}/fdinfo").iterdir():
        try:
            flags = int(re.search(r"flags:\s+(\d+)", info.read_text())[1], 8)
        except FileNotFoundError:
            continue
        count += bool(flags & os.O_PATH)
    return count


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def busy_kernel(request, tmp_path_factory):
    """It has a panel and a worker, and is past the first rollback, which leaves placeholders."""
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        kernel.run(f"{PRELUDE}%steps")
        kernel.run("%%step\npass")
        roll_back(kernel)
        yield kernel


@pytest.mark.parametrize("use", USES)
def test_repeated_forces_leave_the_count_flat(busy_kernel, use):
    kernel, counts = busy_kernel, []
    for _ in range(2):
        kernel.run(USES[use]).wait_for("ready")
        roll_back(kernel)
        kernel.run(ENDS.get(use, "pass"))
        counts.append((placeholders(kernel), vitals.measure(kernel).descriptors))
    assert counts[1][0] == counts[0][0]
    kernel.wait_until(lambda: vitals.measure(kernel).descriptors <= counts[0][1], "a flat count")


def test_an_import_for_later_workers_leaves_nothing(kernel):
    kernel.run(PRELUDE + SLOW_IMPORT_AHEAD)
    roll_back(kernel)
    before = placeholders(kernel)
    kernel.run("%%step\nimport wave")
    kernel.wait_until((kernel.folder / "importing").exists, "the import to begin")
    roll_back(kernel)
    assert placeholders(kernel) == before


@pytest.mark.parametrize("ipykernel", [6])  # where the extension has sockets of its own
def test_a_number_that_has_passed_to_the_user_stays_taken(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel)
    roll_back(kernel)
    kernel.run("%unload_ext nbcancel")
    kernel.run("import os, select; mine = [select.epoll() for _ in range(60)]")
    kernel.run("%load_ext nbcancel")
    roll_back(kernel)
    kernel.run("later = [os.open(os.devnull, os.O_WRONLY) for _ in range(100)]")
    assert kernel.value("[each.fileno() for each in mine if each.fileno() in later]") == []
