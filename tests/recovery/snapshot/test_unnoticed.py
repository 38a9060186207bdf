"""A cell that ends by itself cannot tell that there was a snapshot."""

import pytest

from tests.harness.shared import shared_kernel


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run("import fcntl, psutil, socket, subprocess")
        yield kernel


def beside_a_snapshot(kernel, code):
    """Run a cell, and make sure that it had a snapshot all along."""
    alive = "[child for child in psutil.Process().children() if child.status() != 'zombie']"
    kernel.run(f"{code}\nassert len({alive}) == 1")


def test_closing_a_pipe_is_seen_at_its_other_end(shared):
    shared.run("cat = subprocess.Popen('cat', stdin=subprocess.PIPE, stdout=subprocess.PIPE)")
    beside_a_snapshot(shared, "echo, _ = cat.communicate(b'EOF arrived')")
    assert shared.value("echo") == b"EOF arrived"


def test_closing_one_end_of_a_pair_is_seen_at_once(shared):
    shared.run("import os; reader, writer = os.pipe(); ours, theirs = socket.socketpair()")
    look = "os.set_blocking(reader, False); theirs.setblocking(False)"
    beside_a_snapshot(shared, f"{look}; os.close(writer); pipe = os.read(reader, 1)")
    beside_a_snapshot(shared, "ours.close(); pair = theirs.recv(1)")
    assert shared.value("pipe, pair") == (b"", b"")


def test_without_a_pipe_or_a_connection_of_the_users_no_close_is_hooked(each_kernel):
    each_kernel.run("import os, subprocess; subprocess.run('true');")
    assert each_kernel.value("type(os.close).__name__") == "builtin_function_or_method"


def test_the_functions_of_os_that_are_replaced_neither_bind_nor_fail_to_pickle(shared):
    shared.run("import os, pickle; ends = os.pipe()")
    shared.run("class Holder: close, waitpid = os.close, os.waitpid\nHolder().close(ends[0])")
    assert shared.attempt("Holder().waitpid(1, 0)").ename == "ChildProcessError"
    assert (
        shared.value("[pickle.loads(pickle.dumps(f)) is f for f in (os.close, os.waitpid)]")
        == [True] * 2
    )


def test_closing_a_server_frees_its_port(shared):
    shared.run("server = socket.create_server(('127.0.0.1', 0)); address = server.getsockname()")
    beside_a_snapshot(shared, "server.close(); socket.create_server(address).close()")


def test_closing_a_file_frees_its_lock(shared):
    shared.run(
        "locked, other = open('lock', 'w'), open('lock'); fcntl.flock(locked, fcntl.LOCK_EX)"
    )
    beside_a_snapshot(shared, "locked.close(); fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)")


def test_a_buffer_is_written_once(shared):
    shared.run("buffered = open('out', 'a'); buffered.write('once');")
    beside_a_snapshot(shared, "pass")
    shared.run("buffered.close()")
    assert (shared.folder / "out").read_text() == "once"


def test_a_background_thread_in_blas_hangs_nothing(kernel):
    kernel.run(
        "import threading, time, numpy as np\na = np.random.rand(300, 300); going = True\n"
        "def multiply():\n    while going: a @ a\n"
        "thread = threading.Thread(target=multiply); thread.start()"
    )
    assert [kernel.run(str(number)).result for number in range(30)] == list(map(str, range(30)))
    kernel.run("going = False; thread.join()")


def test_no_warning_is_printed_and_none_is_repeated(kernel):
    (kernel.folder / "library.py").write_text(
        "import warnings\ndef helper(): warnings.warn('once')"
    )
    kernel.run(
        "import os, warnings\n"
        "os.register_at_fork(before=lambda: warnings.warn('as JAX does', RuntimeWarning))\n"
        "from library import helper"
    )
    assert "once" in kernel.run("helper()").stderr
    assert kernel.run("helper()").text == ""


def test_waiting_for_all_children_ends(kernel):
    cell = kernel.attempt("import os\nif not os.fork(): os._exit(0)\nwhile True: os.wait()")
    assert cell.ename == "ChildProcessError"
