"""After a rollback the kernel has new sockets and threads, and all that used the old ones works."""

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import FREES_THE_GIL
from tests.harness.waiting import PATIENCE, wait_until_gone

BEFORE = """
import asyncio, ctypes, ipywidgets, logging, subprocess, nbcancel
import matplotlib.pyplot as plt
label = ipywidgets.Label('old'); logging.basicConfig(level='INFO')
queue = asyncio.Queue(); task = asyncio.create_task(queue.get())
on_thread = nbcancel.get_session().submit(nbcancel.Queue().get)
print('x' * 10**6)  # for which pyzmq starts a thread
%steps
"""


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def forced(request, tmp_path_factory):
    """A cell that started a process, and was then forced with the panel's buttons."""
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        kernel.run(BEFORE)
        started = "print(subprocess.Popen(['sleep', '601']).pid)"
        cell = kernel.start_stuck(f"{started}\n{FREES_THE_GIL}", stop_on_error=False)
        kernel.click("Cancel", of="601")
        cell.wait_for_advice("go back to how they were")
        kernel.click("Force stop")
        yield cell.wait()


@pytest.fixture
def kernel(forced):
    return forced.kernel


def test_the_force_stop_button_rolls_back(forced):
    assert forced.ename == "Cancelled"
    assert "as they were before it" in forced.stdout


def test_the_abandoned_cells_process_ends(forced):
    wait_until_gone(int(forced.stdout.split()[0]))


def test_a_step_on_a_thread_is_lost(kernel):
    assert kernel.value("on_thread.state") == "lost"


def test_the_report_names_no_thread_of_pyzmqs(forced):
    assert "the threads" not in forced.stderr


def test_an_earlier_widget_is_updated(kernel):
    kernel.run("label.value = 'still here'")
    assert "still here" in kernel.widget_text()


def test_an_earlier_logging_handler_prints(kernel):
    assert "logged" in kernel.run("logging.info('logged')").stderr


def test_an_earlier_task_goes_on(kernel):
    assert kernel.run("queue.put_nowait(3); await task").result == "3"


def test_figures_are_shown(kernel):
    assert "image/png" in kernel.run("plt.plot([1]);").displays[0]


def test_input_is_answered(kernel):
    kernel.answers.append("typed")
    assert kernel.run("input()").result == "'typed'"


def test_output_of_c_code_arrives(kernel):
    kernel.run("ctypes.CDLL(None).write(1, b'from C', 6);").wait_for("from C")


def test_large_output_arrives(kernel):
    assert len(kernel.run("print('x' * 10**6)").stdout) == 10**6 + 1


def test_names_are_completed(kernel):
    reply = kernel.client.complete("labe", reply=True, timeout=PATIENCE)
    assert "label" in reply["content"]["matches"]


def test_stop_works(kernel):
    cell = kernel.start_stuck("while True: pass", stop_on_error=False)
    kernel.stop()
    assert cell.wait().ename == "Cancelled"


def test_the_panels_buttons_work(kernel):
    cell = kernel.start_stuck("while True: pass", stop_on_error=False)
    kernel.click("Cancel all")
    assert cell.wait().ename == "Cancelled"
