import os
import re
import signal

import psutil
import pytest

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL
from tests.harness.waiting import PATIENCE, wait_until, wait_until_gone

# It holds the GIL and makes no object, unlike the sum.
ALLOCATES_NOTHING = "any(__import__('itertools').repeat(False))"
LAST_STEP = "__import__('nbcancel').get_session().steps[-2]"


@pytest.mark.parametrize("stuck", [HOLDS_THE_GIL, FREES_THE_GIL, ALLOCATES_NOTHING])
def test_the_notebook_goes_on_from_before_the_cell(each_kernel, stuck):
    kernel = each_kernel
    kernel.run(
        "import random, sqlite3, numpy as np\n"
        "rows = (n for n in range(9)); next(rows); items = [1]; same = [2]\n"
        "db = sqlite3.connect(':memory:'); db.execute('create table t as select 7')\n"
        "class Mine: pass\n"
        "def draw(): return random.random(), float(np.random.rand())\n"
        "random.seed(1); np.random.seed(1); expected = draw(); random.seed(1); np.random.seed(1)"
    )
    early = kernel.start("import time; time.sleep(0.2)")  # so that others queue up behind it
    kernel.folder.joinpath("began").unlink(missing_ok=True)
    cell = kernel.start_stuck(f"next(rows); draw(); items += same; new = Mine()\n{stuck}")
    queued = [kernel.start("ran = True") for _ in range(3)]
    kernel.stop()
    kernel.stop_again()
    assert (cell.wait().ename, len(cell.outputs("error"))) == ("Cancelled", 1)
    assert "rolled back" in cell.stderr
    assert f"It was at line 3: {stuck}" in cell.stderr
    assert [other.wait().status for other in queued] == ["aborted"] * 3
    after = kernel.run(f"salvaged = {LAST_STEP}.salvaged")
    numbers = [each.replies[0]["execution_count"] for each in (early, cell, after)]
    assert numbers == [3, 4, 5]
    assert kernel.value("next(rows), items, draw() == expected") == (1, [1], True)
    assert kernel.value("db.execute('select * from t').fetchall()") == [(7,)]
    assert kernel.value("{'new', 'ran'} & set(globals()) == set()")
    assert kernel.value("sorted(salvaged), salvaged['items']") == (["items", "new"], [1, 2])
    kernel.run(re.search(r"import nbcancel; .*", cell.stderr)[0])
    assert kernel.value("isinstance(new, Mine), items") == (True, [1, 2])
    assert [len(each.replies) for each in (cell, *queued)] == [1] * 4
    statuses = kernel.strays.outputs("status")
    assert statuses.count({"execution_state": "starting"}) <= 1


def test_run_all_queues_cells_before_the_extension_loads(start_kernel):
    for ipykernel in (6, 7):
        kernel = start_kernel(ipykernel, load=False)
        codes = ["%load_ext nbcancel", "%config NbCancel.grace = 0.1"]
        codes += [f"%%timeout 0.3\n{HOLDS_THE_GIL}", *["1"] * 5]
        cells = [kernel.start(code) for code in codes]
        assert [cell.wait().status for cell in cells] == ["ok", "ok", "error", *["aborted"] * 5]
        assert cells[2].ename == "DeadlineExceeded"


@pytest.mark.parametrize(
    "code",
    [
        f"%%timeout 0.2\nawait asyncio.sleep(0)\n{FREES_THE_GIL}",
        f"with nbcancel.timeout(0.2): {HOLDS_THE_GIL}",
        "nbcancel.get_session().run(sum, range(10**12), timeout=0.2)",
        f"%%timeout 0.2\nwith nbcancel.shield(): {HOLDS_THE_GIL}",
        "%%timeout 0.2\nThreadPoolExecutor().submit(sum, range(10**12)).result()",
    ],
)
def test_timeouts_force_too(kernel, code):
    kernel.run("import asyncio, nbcancel; from concurrent.futures import ThreadPoolExecutor")
    kernel.run("%config NbCancel.grace = 0.1\n%config NbCancel.shield_limit = 0.5")
    cell = kernel.attempt(code)
    assert (cell.ename, "abandoned" in cell.stderr) == ("DeadlineExceeded", True)
    assert kernel.value(f"{LAST_STEP}.state") == "timed_out"


def test_one_stop_or_another_steps_deadline_destroys_nothing(kernel):
    kernel.run("import ctypes, nbcancel, os; pid = os.getpid()\n%config NbCancel.grace = 0")
    # usleep through PyDLL keeps the GIL, and the blocked signals let it run to its end.
    hold = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "open('began', 'w').close(); ctypes.PyDLL(None).usleep(2_500_000)\n"
        "signal.pthread_sigmask(signal.SIG_SETMASK, [])"
    )
    submit = "nbcancel.get_session().submit(nbcancel.Queue().get, timeout=0.5)"
    cell = kernel.start(f"{submit}\n{hold}", stop_on_error=False)
    wait_until((kernel.folder / "began").exists)
    kernel.stop()
    assert "abandoned" not in cell.wait().stderr
    assert kernel.value("pid == os.getpid()")


def test_the_force_stop_button_and_what_works_afterwards(each_kernel):
    kernel = each_kernel
    kernel.run(
        "import asyncio, ctypes, ipywidgets, logging, subprocess, threading, nbcancel\n"
        "import matplotlib.pyplot as plt\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "label = ipywidgets.Label('old'); logging.basicConfig(level='INFO')\n"
        "pool = ThreadPoolExecutor(1); pool.submit(int).result()\n"
        "server = subprocess.Popen(['sleep', '600'])\n"
        "queue = asyncio.Queue(); task = asyncio.create_task(queue.get())\n"
        "on_thread = nbcancel.get_session().submit(nbcancel.Queue().get)\n"
        "%steps"
    )
    started = "print(subprocess.Popen(['sleep', '601']).pid)"
    cell = kernel.start_stuck(f"{started}\n{FREES_THE_GIL}", stop_on_error=False)
    kernel.click("Cancel", of="601")
    cell.wait_for("variables go back to how they were")
    kernel.click("Force stop")
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(int(cell.stdout))
    kernel.run("label.value = 'still here'")
    assert "still here" in kernel.widget_text()
    assert "logged" in kernel.run("logging.info('logged')").stderr
    assert "image/png" in kernel.run("plt.plot([1]);").displays[0]
    kernel.answers.append("typed")
    assert kernel.run("input()").result == "'typed'"
    kernel.run("ctypes.CDLL(None).write(1, b'from C', 6);").wait_for("from C")
    assert kernel.run("queue.put_nowait(3); await task").result == "3"
    assert kernel.value("pool.submit(abs, -1).result(), on_thread.state") == (1, "lost")
    assert kernel.value("server.poll()") is None
    kernel.run("server.kill(); server.wait()")
    reply = kernel.client.complete("labe", reply=True, timeout=PATIENCE)
    assert "label" in reply["content"]["matches"]
    for press in (kernel.stop, lambda: kernel.click("Cancel all")):
        again = kernel.start_stuck("while True: pass", stop_on_error=False)
        press()
        assert again.wait().ename == "Cancelled"


def test_history_is_kept(start_kernel, force):
    kernel = start_kernel()
    kernel.run("first = 1")
    cells = [force(kernel), kernel.run("second = 2")]
    kernel.run("history = get_ipython().history_manager; history.writeout_cache()")
    query = "select line from history where session = ?"
    stored = kernel.value(f"history.db.execute({query!r}, [history.session_number]).fetchall()")
    assert stored[:5] == [(1,), (2,), (3,), (4,), (5,)]
    assert kernel.value("In[2], In[4]") == ("first = 1", "second = 2")
    assert not any("istory" in cell.text for cell in cells)


def test_devices_and_their_background_steps_go_on(each_kernel, force):
    kernel = each_kernel
    kernel.run("%%step\nimport os, time\nrows = (n for n in range(9)); worker = os.getpid()")
    wait = "while not os.path.exists({!r}): time.sleep(0.01)".format
    kernel.run(f"%%step --background\n{wait('began')}\nduring = 1")
    kernel.run(f"%%step --background\n{wait('go')}\nafterwards = 2")
    force(kernel)
    kernel.run("open('go', 'w').close()\n%wait")
    assert kernel.value("during, afterwards") == (1, 2)
    assert kernel.run("%%step\nnext(rows), worker == os.getpid()").result == "(0, True)"


def test_threaded_libraries_work_afterwards(kernel, force):
    pytest.importorskip("sklearn")
    use = """
a = np.random.rand(400, 400)
results = (a @ a).shape, KMeans(2, n_init=1).fit(a).labels_.shape
results += (joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3)),)"""
    kernel.run(f"import joblib, numpy as np; from sklearn.cluster import KMeans{use}")
    kernel.run("import multiprocessing; pool = multiprocessing.Pool(1)")
    report = force(kernel).stderr
    assert "the variables pool" in report
    assert "Exception ignored" not in report
    kernel.run(f"before = results{use}")
    assert kernel.value("results == before")
    assert kernel.attempt("pool.map(abs, [1])").ename == "ValueError"


def test_twenty_forces_pile_nothing_up(kernel):
    kernel.run("%config NbCancel.grace = 0\n%steps")
    measure = (
        "(me := __import__('psutil').Process()).num_fds(), me.num_threads(), "
        "len(__import__('traceback').extract_stack()), me.memory_info().rss"
    )
    samples = []
    for _ in range(20):
        assert (
            kernel.attempt(f"%%timeout 0.2\nsaved = bytes(5_000_000)\n{HOLDS_THE_GIL}").ename
            == "DeadlineExceeded"
        )
        kernel.run("import ctypes; ctypes.CDLL(None).malloc_trim(0);")  # free memory is no pile
        samples.append(kernel.value(measure))
    wait_until(lambda: len(kernel.processes()) == 2, "only the waiter and the kernel")
    (fds, threads, depth, rss), last = samples[5], samples[-1]
    assert last[0] <= fds + 4
    assert last[1] <= threads + 2
    assert last[2] == depth
    # Each force retires about 1 MB of sockets. Keeping every salvage would add 70 MB.
    assert last[3] < rss + 35e6


@pytest.mark.parametrize("how", ["shut down", "restart", "kill the first pid"])
def test_the_kernel_ends_completely_afterwards(each_kernel, force, how):
    kernel = each_kernel
    kernel.run("import subprocess; server = subprocess.Popen(['sleep', '600'])")
    force(kernel)
    kernel.start_stuck("while True: pass")
    pids, process = [p.pid for p in kernel.processes()], kernel.manager.provisioner.process
    if how == "shut down":
        kernel.stop()
        kernel.manager.request_shutdown()
        assert process.wait(PATIENCE) == 0
    elif how == "restart":
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(PATIENCE)
    else:
        os.kill(process.pid, signal.SIGKILL)
    wait_until_gone(*pids)


def test_a_killed_kernel_takes_its_snapshot_with_it(kernel):
    kernel.start_stuck(HOLDS_THE_GIL)
    (snapshot,) = psutil.Process(kernel.pid).children()
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until_gone(snapshot.pid)


def test_a_forced_cells_own_thread_in_native_code_ends_too(kernel, force):
    kernel.run("import os; from concurrent.futures import ThreadPoolExecutor; pid = os.getpid()")
    kernel.run("%config NbCancel.grace = 60")
    force(kernel, stuck=f"ThreadPoolExecutor().submit(lambda: {FREES_THE_GIL}).result()")
    assert kernel.value("pid != os.getpid()")


def test_nothing_hangs_on_what_is_gone_and_all_of_it_is_named(kernel, force):
    kernel.run(
        """import multiprocessing, sys, threading
from concurrent.futures import ThreadPoolExecutor
class Guarded:
    def __getstate__(self):
        with lock: return {}
class Tee:
    def __init__(self, *files): self.files = files
    def write(self, text): return [file.write(text) for file in self.files][0]
    def flush(self): [file.flush() for file in self.files]
guarded, rebound, lock, queue = Guarded(), None, threading.Lock(), multiprocessing.Queue()
lock.acquire(); sys.stdout = Tee(sys.stdout, open('tee', 'w'))
task = ThreadPoolExecutor().submit(threading.Event().wait)
while not task.running(): pass"""
    )
    cell = force(kernel, "lock.release(); guarded.x = 1; rebound = threading.Lock()")
    for named in ("variables queue", "replacement of sys.stdout", "not be saved from it: rebound"):
        assert named in cell.stderr
    assert kernel.attempt("task.result()").ename == "DeviceLost"
