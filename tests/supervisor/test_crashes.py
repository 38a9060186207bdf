"""A plain cell that ends the kernel's process ends with an error, and the variables stay."""

import signal

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import SEGFAULTS, crash
from tests.harness.waiting import is_alive, wait_until_gone

BEFORE = """
import ctypes, itertools, mmap, os, signal, subprocess, threading
libc = ctypes.CDLL(None); counter = (n for n in itertools.count()); items = [1]
def segfault(): ctypes.string_at(0)
def on_a_thread(fn): thread = threading.Thread(target=fn); thread.start(); thread.join()
def on_a_native_thread():
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.strlen, None); libc.sleep(600)
def recurse(n): return n and recurse(n - 1)
def descend(n): yield from descend(n - 1) if n else [0]
def recurse_for_ever():
    while True: recurse(900), list(descend(30))
def overflow():
    nested = iter(int, 1)
    for _ in range(1_000_000): nested = map(abs, nested)
    next(nested)
def read_past_the_end():
    file = open('mapped', 'w+b'); file.truncate(8192); view = mmap.mmap(file.fileno(), 8192)
    file.truncate(0); view[5000]
"""
DEATHS = {
    "segfault()": ("SIGSEGV", "memory that it does not own"),
    "on_a_thread(segfault)": ("SIGSEGV", "memory that it does not own"),
    "on_a_native_thread()": ("SIGSEGV", "memory that it does not own"),
    "overflow()": ("SIGSEGV", "overflowed its stack"),
    "os.abort()": ("SIGABRT", "failed check"),
    "read_past_the_end()": ("SIGBUS", "memory-mapped file"),
    "libc.exit(3)": ("exit status 3", "called exit()"),
    "os._exit(0)": ("exit status 0", "os._exit()"),
    "os.kill(os.getpid(), signal.SIGKILL)": ("SIGKILL", "a program killed it"),
    "os.kill(os.getpid(), signal.SIGTERM)": ("SIGTERM", "sent that signal"),
}


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def kernel(request, tmp_path_factory):
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        kernel.run(BEFORE)
        yield kernel


@pytest.mark.parametrize("line", DEATHS)
def test_the_error_names_it_and_the_variables_are_as_before(kernel, line):
    count = kernel.value("next(counter)")
    cell = crash(kernel, f"\nitems.append(2); new = next(counter)\n{line}")
    (how, cause), number = DEATHS[line], cell.replies[0]["execution_count"]
    assert cell.evalue.startswith(f"Cell [{number}] crashed ({how}) at line 2: {line}\n")
    assert cause in cell.evalue
    assert len(cell.outputs("error")) == 1
    assert kernel.value("items, 'new' in dir(), next(counter)") == ([1], False, count + 1)


@pytest.mark.parametrize("line", ["segfault()", "libc.exit(3)"])
def test_the_line_inside_a_loop_is_found(kernel, line):
    assert f"at line 3: {line}" in crash(kernel, f"for _ in range(2):\n  pass\n  {line}").evalue


@pytest.mark.parametrize(
    ("call", "how"),
    [("strlen(None)", "SIGSEGV"), ("abort()", "SIGABRT"), ("exit(3)", "exit status 3")],
)
def test_threads_that_run_during_the_crash_change_neither_its_cause_nor_its_line(kernel, call, how):
    line = f"libc.{call}"  # which frees the GIL
    code = f"for _ in range(2):\n  threading.Thread(target=recurse_for_ever).start()\n  {line}"
    for _ in range(8):  # reading the frames of such a thread crashes about every other time
        assert f"crashed ({how}) at line 3: {line}" in crash(kernel, code).evalue


def test_the_line_is_found_among_more_threads_than_faulthandler_lists(kernel):
    start = "for _ in range(120): threading.Thread(target=threading.Event().wait).start()"
    assert "at line 3: segfault()" in crash(kernel, f"{start}\nif True:\n  segfault()").evalue


@pytest.mark.parametrize(
    "head", ["%%time\n\npass", "%%capture\npass\npass", "!echo a \\\n b\npass", "# \f\n\npass"]
)
def test_the_line_is_found_whatever_ipython_makes_of_the_cell(kernel, head):
    assert "at line 4: segfault()\n" in crash(kernel, f"{head}\nsegfault()").evalue


def test_an_odd_message_in_the_queue_does_not_fail_the_recovery(kernel):
    current, session = kernel.process(), kernel.client.session
    cell = kernel.start_stuck("while True: pass", stop_on_error=False)
    session.send(kernel.client.shell_channel.socket, {**session.msg("comm_msg"), "content": b"[]"})
    kernel.wait_for_requests()
    current.send_signal(signal.SIGSEGV)
    assert "Your variables are as they were" in cell.wait().evalue


def test_a_kill_leaves_no_stack_so_the_statement_is_named(kernel):
    cell = crash(kernel, "pass\nfor _ in range(2):\n  os.kill(os.getpid(), 9)")
    assert "in lines 2 to 3: for _ in range(2):" in cell.evalue


@pytest.mark.parametrize("stop_on_error", [True, False])
def test_each_queued_cell_gets_one_reply(kernel, stop_on_error):
    (gate := kernel.folder / "gate").unlink(missing_ok=True)
    first = kernel.start("ran = []; libc.usleep(100_000)")  # so that some queue before the fork
    code = "while not os.path.exists('gate'): pass\nsegfault()"
    cell = kernel.start(code, stop_on_error=stop_on_error)
    queued = [kernel.start(f"ran.append({n})") for n in range(3)]
    kernel.wait_until(lambda: cell.outputs("execute_input"))
    queued += [kernel.start(f"ran.append({n})") for n in range(3, 6)]
    kernel.wait_for_requests()
    gate.touch()
    for each in (first, cell, *queued):
        each.wait()
    assert kernel.value("ran") == ([] if stop_on_error else list(range(6)))
    status = "aborted" if stop_on_error else "ok"
    assert [[reply["status"] for reply in each.replies] for each in queued] == [[status]] * 6
    assert (len(first.replies), len(cell.replies)) == (1, 1)


def test_the_cells_processes_end_and_an_earlier_cells_go_on(kernel):
    earlier = kernel.value("(server := subprocess.Popen(['sleep', '600'])).pid")
    crash(kernel, "os.system('sleep 600 & echo $! > pid')\nsegfault()")
    wait_until_gone(int((kernel.folder / "pid").read_text()))
    assert is_alive(earlier)
    kernel.run("server.kill()")


def test_a_crash_in_a_forked_child_is_the_childs_alone(kernel):
    cell = kernel.run("if not (child := os.fork()): segfault()\nos.waitpid(child, 0)[1] & 127")
    assert cell.result == "11"


def test_the_step_has_failed(kernel):
    crash(kernel)
    assert kernel.value("__import__('nbcancel').get_session().steps[-2].state") == "failed"


@pytest.mark.parametrize("magic", ["load_ext", "reload_ext"])
def test_a_crash_in_the_cell_that_loads_it(start_kernel, magic):
    kernel = start_kernel(load=magic == "reload_ext")
    cell = crash(kernel, f"kept = 1\n%{magic} nbcancel\nlost = 2\n{SEGFAULTS}\nran = True")
    assert f"Cell [{cell.replies[0]['execution_count']}] crashed (SIGSEGV) at line 4" in cell.evalue
    assert kernel.value("kept, {'lost', 'ran'} & {*dir()} or None") == (1, None)


def test_with_polars_it_restarts_from_the_archive(start_kernel):
    pytest.importorskip("polars")
    kernel = start_kernel()
    kernel.run("import polars as pl; df = pl.DataFrame({'k': [1, 1]}); df.group_by('k').len()")
    kernel.run("rows = (n for n in range(3))")
    cell, queued = kernel.start(f"df = None\n{SEGFAULTS}"), kernel.start("pass")
    assert "(SIGSEGV) at line 2" in cell.wait().evalue
    assert "Python was restarted (this notebook uses Polars)" in cell.traceback
    assert "Not kept: rows" in cell.traceback
    assert queued.wait().status == "aborted"
    assert kernel.value("df.group_by('k').len()['len'][0]") == 2
