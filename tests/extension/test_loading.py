"""Loading and unloading the extension, in a kernel and in a terminal."""

import sys

import pexpect
import psutil
import pytest

from tests.harness.kernel import kernel_environment
from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.waiting import PATIENCE, wait_until_gone

SNAPSHOT = """
def snapshot():
    import signal, sys
    shell = get_ipython(); kernel = shell.kernel
    wakeup = signal.set_wakeup_fd(-1); signal.set_wakeup_fd(wakeup)
    return dict(
        signals={number: signal.getsignal(number) for number in signal.valid_signals()},
        wakeup=wakeup,
        methods=[{k for k, v in vars(owner).items() if callable(v)} for owner in (shell, kernel)],
        magics={kind: set(table) for kind, table in shell.magics_manager.magics.items()},
        events={name: list(hooks) for name, hooks in shell.events.callbacks.items()},
        transformers=list(shell.input_transformers_cleanup),
        configurables=list(shell.configurables),
        finders=list(sys.meta_path),
        channel=(kernel.shell_stream.socket, kernel.shell_stream._recv_callback),
    )
import threading
def our_threads():
    return [t.name for t in threading.enumerate() if t.name.startswith("nbcancel")]
"""


class TestUnloading:
    @pytest.fixture(scope="class", **EACH_IPYKERNEL)
    @classmethod
    def kernel(cls, request, tmp_path_factory):
        """It had a panel, a worker and a background step when the extension was unloaded."""
        with shared_kernel(tmp_path_factory, request.param) as kernel:
            kernel.run("%unload_ext nbcancel")
            kernel.run(SNAPSHOT)
            kernel.run("before = snapshot()")
            kernel.run("%load_ext nbcancel")
            assert kernel.value("snapshot() != before and our_threads() != []")
            kernel.run("%steps")
            kernel.wait_until(lambda: kernel.buttons("Cancel all"), "the panel")
            kernel.run("%%step\nimport os; worker = os.getpid()")
            kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)")
            kernel.run("%unload_ext nbcancel")
            yield kernel

    def test_it_puts_back_all_that_loading_changed(self, kernel):
        assert kernel.value("[k for k, v in snapshot().items() if before[k] != v]") == []

    def test_it_cancels_background_steps(self, kernel):
        assert kernel.value("s.state") == "cancelled"

    def test_it_ends_our_threads(self, kernel):
        kernel.wait_until(lambda: not kernel.value("our_threads()"), "our threads to end")

    def test_it_ends_the_workers(self, kernel):
        wait_until_gone(kernel.value("worker"))

    def test_it_leaves_no_button(self, kernel):
        assert not kernel.buttons("Cancel all")

    def test_stop_is_a_keyboard_interrupt_again(self, kernel):
        cell = kernel.start("print('began', flush=True)\nwhile True: pass", stop_on_error=False)
        cell.wait_for("began")
        kernel.stop()
        assert cell.wait().ename == "KeyboardInterrupt"


def test_reloading_with_cells_queued(each_kernel):
    codes = ["%reload_ext nbcancel", "x = 1", "%reload_ext nbcancel", "x + 1"]
    cells = [each_kernel.start(code) for code in codes]
    assert [cell.wait().status for cell in cells] == ["ok"] * 4
    assert each_kernel.attempt("%%timeout 10ms\nwhile True: pass").ename == "DeadlineExceeded"


def test_closing_the_notebooks_session_does_not_end_the_notebook(kernel):
    kernel.run("import nbcancel\nwith nbcancel.get_session() as old: pass")
    assert kernel.attempt("old.run(int)").ename == "SessionClosed"
    assert kernel.value("nbcancel.get_session().run(int)") == 0


def test_it_can_be_loaded_in_every_kernel(start_kernel):
    for ipykernel in (6, 7):
        arguments = ["--IPKernelApp.extensions=nbcancel"]
        kernel = start_kernel(ipykernel, load=False, arguments=arguments)
        kernel.run("%steps")
        cell = kernel.start("while True: pass")
        kernel.click("Cancel", of="while True")
        assert cell.wait().ename == "Cancelled"


def test_shutting_down_is_clean(each_kernel):
    each_kernel.run("%steps")
    each_kernel.run("%%step\npass")
    process = each_kernel.manager.provisioner.process
    children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    each_kernel.manager.request_shutdown()
    assert process.wait(PATIENCE) == 0
    wait_until_gone(*children)
    assert "Traceback" not in (each_kernel.folder / "kernel.log").read_text()


def test_uncancelled_cells_behave_as_on_a_stock_kernel(start_kernel):
    codes = [
        "x = 1\nx + 1",
        "x;",
        "def f():\n    raise ValueError('no')\nf()",
        "1 +",
        "raise KeyboardInterrupt",
        "raise SystemExit(3)",
        "import asyncio\nawait asyncio.sleep(0, 'slept')",
        "await asyncio.sleep(0); raise asyncio.CancelledError",
        "import contextvars; v = contextvars.ContextVar('v'); v.set(2);",
        "v.get(0)",
        "%%capture out\nprint(1)",
        "out.stdout, _, len(In)",
    ]

    def transcript(kernel, first):
        kernel.run(first)
        cells = map(kernel.attempt, codes)
        pid = f"ipykernel_{kernel.pid}"  # IPython 7 shows a cell's file, which is named after it
        return [(c.status, c.ename, c.result, c.stdout, c.traceback.split(pid)) for c in cells]

    stock = transcript(start_kernel(load=False), "pass")
    assert transcript(start_kernel(load=False), "%load_ext nbcancel") == stock


@pytest.fixture
def terminal(tmp_path, no_process_is_left_behind):
    """IPython in a terminal, which must exit cleanly after the test."""
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "IPython", "--simple-prompt", "--no-banner", "--ext=nbcancel"],
        env=kernel_environment(IPYTHONDIR=str(tmp_path)),
        encoding="utf-8",
        timeout=PATIENCE,
        echo=False,
    )
    with terminal:
        yield terminal
        type_in(terminal, "exit", pexpect.EOF)
    assert terminal.exitstatus == 0


def type_in(terminal, code, expected):
    terminal.expect(r"In \[\d+\]: ")
    terminal.sendline(code)
    terminal.expect(expected)


def test_ctrl_c_in_a_terminal_cancels_the_step(terminal):
    type_in(terminal, "import time; print('beg' + 'an'); time.sleep(600)", "began")
    terminal.sendintr()
    terminal.expect("Stop was pressed")
    type_in(
        terminal, "%steps", r"Work +Name +Device +State[^\n]*\ncell \[1\] +import time.* cancelled"
    )


def test_a_timeout_in_a_terminal(terminal):
    cell = "get_ipython().run_cell_magic('timeout', '10ms', 'import time; time.sleep(600)')"
    type_in(terminal, cell, "timed out")


def test_a_step_cell_in_a_terminal(terminal):
    cell = "kept = 41; get_ipython().run_cell_magic('step', '', 'kept + 1')"
    type_in(terminal, cell, r"Out\[1\]: 42")
