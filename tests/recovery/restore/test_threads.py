"""Nothing waits for a thread that a recovery has lost."""

import pytest

from tests.harness.recoveries import ROLLBACKS, needs, recover, recovered

THREADS = """
import asyncio, http.server, queue, threading, time, urllib.request, zmq
from concurrent.futures import Future, ThreadPoolExecutor
def start(target, *args, name=None):
    (thread := threading.Thread(target=target, args=args, name=name, daemon=True)).start()
    return thread
lock, bare, in_task, mine = (threading.Lock() for _ in range(4)); mine.acquire()
reentrant, ready = threading.RLock(), threading.Barrier(3)
def hold():
    bare.acquire()
    with lock, reentrant: ready.wait(); time.sleep(600)
def task():
    with in_task: ready.wait(); time.sleep(600)
holder = start(hold, name='holder'); ThreadPoolExecutor().submit(task); ready.wait()
jobs, done = queue.Queue(), []
def serve():
    while True: done.append(jobs.get()); jobs.task_done()
promise = Future(); start(lambda: promise.set_result(time.sleep(600)))
start(serve); jobs.put(1); jobs.join()
loop = asyncio.new_event_loop(); looping = start(loop.run_forever)
async def echo(reader, writer):
    while line := await reader.readline(): writer.write(line)
def call(work): return asyncio.run_coroutine_threadsafe(work, loop).result()
address = call(asyncio.start_server(echo, '127.0.0.1')).sockets[0].getsockname()
idle, used = [await asyncio.open_connection(*address) for _ in range(2)]
async def ask(streams): streams[1].write(b'?\\n'); return await streams[0].readline()
await ask(idle), await ask(used)
web = http.server.HTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)
web.RequestHandlerClass.log_message = lambda *args: None; start(web.serve_forever)
pushing = zmq.Context().socket(zmq.PUSH)
"""
SIMPLE_QUEUES = """
import queue, threading
asked, answers = queue.SimpleQueue(), queue.SimpleQueue(); ask = asked.put
def answer():
    while True: answers.put(-asked.get())
def start(): threading.Thread(target=answer, daemon=True).start()
"""


@pytest.fixture(scope="module", params=ROLLBACKS)
def after(request, tmp_path_factory):
    with recovered(tmp_path_factory, request.param, THREADS, "await ask(used)") as after:
        yield after


@pytest.fixture
def kernel(after):
    return after.kernel


def test_a_lost_thread_is_named(after):
    assert after.says_of("holder") == "(the thread holder). Start it again."


@pytest.mark.parametrize("name", ["lock", "bare", "reentrant", "in_task"])
def test_a_lock_that_it_held_is_free_and_named(after, name):
    assert "check what it guards" in after.says_of(name)
    assert after.kernel.value(f"{name}.acquire(blocking=False)")


def test_a_lock_that_a_cell_holds_stays_held(after):
    assert (after.kernel.value("mine.locked()"), after.says_of("mine")) == (True, "")


def test_waiting_for_it_raises_until_it_has_been_started_again(after, kernel):
    assert "Start that thread again" in after.says_of("jobs")
    kernel.run("(pool := ThreadPoolExecutor()).submit(int).result()")  # an idle worker is no help
    assert kernel.attempt("jobs.put(2); jobs.join()").ename == "DeviceLost"
    kernel.run("start(serve); jobs.join(); jobs.put(3); jobs.join()")
    assert kernel.value("done") == [1, 2, 3]


def test_a_simple_queue_gives_what_it_has_and_then_raises(start_kernel):
    kernel = start_kernel()
    kernel.run(SIMPLE_QUEUES)
    for way in ROLLBACKS:
        kernel.run("start(); ask(1); ask(2); answers.get()\nwhile answers.empty(): pass")
        assert "Start that thread again" in recover(kernel, way).says_of("answers")
        assert kernel.value("answers.get(), isinstance(answers, queue.SimpleQueue)") == (-2, True)
        assert kernel.attempt("answers.get()").ename == "DeviceLost"
    assert kernel.value("start(), ask(3), answers.get()")[2] == -3


def test_a_future_that_it_was_to_complete_fails(after):
    assert after.says_of("promise")
    assert after.kernel.attempt("promise.result()").ename == "DeviceLost"


def test_an_event_loops_thread_runs_again(after, kernel):
    assert kernel.value("call(asyncio.sleep(0, 7)), looping.is_alive()") == (7, True)
    assert after.says_of("looping") == ""


def test_an_asyncio_connection_goes_on_unless_the_cell_used_it(after, kernel):
    assert kernel.run("await ask(idle)").result == repr(b"?\n")
    assert kernel.attempt("await ask(used)").ename in ("ConnectionResetError", "BrokenPipeError")
    assert (after.says_of("idle"), "Connect again" in after.says_of("used")) == ("", True)


def test_a_server_serves_again(kernel):
    kernel.run("opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))")
    assert kernel.value("opener.open('http://%s:%d' % web.server_address).status") == 200


def test_a_zeromq_socket_is_named_and_raises(after, kernel):
    assert after.says_of("pushing")
    assert kernel.attempt("pushing.send(b'')").ename == "DeviceLost"


def test_locks_and_queues_come_through_a_restart_unless_a_thread_was_using_them(start_kernel):
    kernel = start_kernel()
    kernel.run(
        "import queue, threading\n"
        "lock, held, event = threading.Lock(), threading.RLock(), threading.Event()\n"
        "held.acquire(); idle, served = queue.Queue(), queue.Queue(); idle.put(1); event.set()\n"
        "threading.Thread(target=lambda: served.get(), daemon=True).start()"
    )
    assert "a thread was using it" in recover(kernel, "deep").says_of("served")
    assert kernel.value("lock.locked(), held.release(), event.wait(), idle.get()") == (
        False,
        None,
        True,
        1,
    )


@needs("fsspec", "aiohttp")
def test_fsspec_goes_on_whether_or_not_the_cell_used_it(start_kernel):
    kernel = start_kernel()
    kernel.run(
        "import fsspec, http.server, threading; open('data', 'w').write('7')\n"
        "class Handler(http.server.SimpleHTTPRequestHandler):\n"
        "    protocol_version, log_message = 'HTTP/1.1', lambda *args: None\n"
        "web = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)\n"
        "threading.Thread(target=web.serve_forever, daemon=True).start()\n"
        "files = fsspec.filesystem('http'); url = 'http://%s:%d/data' % web.server_address\n"
        "files.cat(url)"
    )
    for way, during in (("force", "pass"), ("crash", "files.cat(url)")):
        assert recover(kernel, way, during).says_of("files") == ""
        assert kernel.value("files.cat(url)") == b"7"
