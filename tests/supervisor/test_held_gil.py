"""What the supervisor does for a kernel whose GIL is held."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from nbcancel.kernel.application import BUTTON_PREFIX
from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import HOLDS_THE_GIL, START_A_THREAD, force

# Through PyDLL, a C call keeps the GIL.
BEFORE = """
import ctypes, os, signal, threading, time
held = ctypes.PyDLL(None); rows = (n for n in range(99))
def deadlock():
    mutex = ctypes.create_string_buffer(64); held.pthread_mutex_lock(mutex)
    held.pthread_mutex_lock(mutex)
def hold_until(name):
    if not os.path.exists(name): os.mkfifo(name)
    held.close(held.open(name.encode(), os.O_RDONLY))
"""


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def shared(request, tmp_path_factory):
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        kernel.run(BEFORE)
        yield kernel


@pytest.fixture
def kernel(shared):
    shared.wait_until(lambda: not shared.widget_text().strip(), "an earlier cell's line to close")
    return shared


def release(kernel, name):
    kernel.wait_until((kernel.folder / name).exists)
    (kernel.folder / name).write_text("")


def lines_of(cell):
    """The kinds of the messages that have shown and changed its line."""

    def is_line(message):
        shown_as = message["content"].get("transient", {}).get("display_id")
        return shown_as == f"nbcancel-{message['parent_header']['msg_id']}"

    ours = filter(is_line, cell.all_messages)
    return [(m["msg_type"], len(m["content"]["data"]) > 1) for m in ours]


def test_the_line_appears_its_clock_runs_and_its_buttons_work(kernel):
    cell = kernel.start(f"x = 1\n{HOLDS_THE_GIL}", stop_on_error=False)
    first = int(kernel.wait_for_widgets(r"running (\d+) s in native code at line 2: sum")[1])
    kernel.wait_for_widgets(rf"running (?!{first} s)\d+ s")
    kernel.click("Cancel")
    cell.wait_for_advice("press Stop again, or Force stop")
    kernel.wait_for_widgets("cancelling")
    kernel.click("Force stop")
    assert (cell.wait().ename, "as they were before it" in cell.stdout) == ("Cancelled", True)
    assert lines_of(cell).count(("display_data", True)) == 1
    assert lines_of(cell)[-1] == ("update_display_data", False)
    kernel.wait_until(lambda: not kernel.widget_text().strip(), "the line to go")


def test_a_line_that_the_kernel_has_drawn_goes_on_and_leaves_no_stale_place(kernel):
    code = f"while not os.path.exists('drawn'): time.sleep(0.01)\n{HOLDS_THE_GIL}"
    (kernel.folder / "drawn").unlink(missing_ok=True)
    cell = kernel.start(code, stop_on_error=False)
    kernel.wait_for_widgets("line 1")
    kernel.wait_until(lambda: lines_of(cell), "its widgets to be displayed")
    (kernel.folder / "drawn").touch()
    kernel.wait_for_widgets("in native code at line 2")
    assert "line 1" not in kernel.widget_text()
    kernel.click("Cancel")
    kernel.click("Force stop")
    assert cell.wait().ename == "Cancelled"
    assert lines_of(cell).count(("display_data", True)) == 1
    kernel.wait_until(lambda: not kernel.widget_text().strip(), "the line to go")


def test_the_kernel_takes_the_line_back_once_the_call_returns(kernel):
    cell = kernel.start("hold_until('back')\nwhile True: pass", stop_on_error=False)
    kernel.wait_for_widgets("in native code at line 1")
    release(kernel, "back")
    kernel.wait_for_widgets("line 2 while True")
    kernel.wait_until(lambda: "native" not in kernel.widget_text(), "the old text to go")
    kernel.click("Cancel")
    assert (cell.wait().ename, "was forced to stop" in cell.text) == ("Cancelled", False)
    assert lines_of(cell).count(("display_data", True)) == 1


def test_a_cell_that_ends_by_itself_keeps_nothing_of_the_line(kernel):
    cell = kernel.start("hold_until('ends')")
    kernel.wait_for_widgets("in native code")
    release(kernel, "ends")
    assert (cell.wait().status, lines_of(cell)[-1]) == ("ok", ("update_display_data", False))
    kernel.wait_until(lambda: not kernel.widget_text().strip(), "the line to go")


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_a_kernel_that_ends_as_it_draws_the_line_leaves_nothing_of_it(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel)  # a shared one may still have an earlier cell's button
    code = """import ipywidgets, time
def open_and_stall(button): ipywidgets.Widget.open(button); time.sleep(600)
ipywidgets.Button.open = open_and_stall
time.sleep(600)"""
    current, cell = kernel.process(), kernel.start(code, stop_on_error=False)
    kernel.wait_until(lambda: any(name.startswith(BUTTON_PREFIX) for name in kernel.widgets))
    current.kill()
    assert "Your variables are as they were" in cell.wait().traceback
    kernel.wait_until(lambda: not kernel.widgets, "its widgets to close")


def test_a_line_that_the_kernel_draws_as_it_salvages_is_not_a_second_one(start_kernel):
    kernel = start_kernel()
    # The supervisor reads nothing from the salvage's start until the snapshot asks to take over.
    kernel.run(f"""import os, signal, threading
from nbcancel.recovery.link import Link
from nbcancel.supervisor.output_area import OutputArea
drawn, display, tell = threading.Event(), OutputArea.display, Link.tell
def display_and_note(*args, **names): display(*args, **names); drawn.set()
def tell_and_wake(link, kind, *rest):
    tell(link, kind, *rest)
    if kind == 'take over': os.kill({kernel.pid}, signal.SIGCONT)
OutputArea.display, Link.tell = display_and_note, tell_and_wake
class Slow:
    def __reduce__(self):
        os.kill({kernel.pid}, signal.SIGSTOP); drawn.wait()
        return int, ()""")
    cell = kernel.start(f"made = Slow()\n{HOLDS_THE_GIL}", stop_on_error=False)
    kernel.wait_for_widgets("in native code")
    kernel.click("Cancel")
    kernel.click("Force stop")
    assert cell.wait().ename == "Cancelled"
    assert lines_of(cell).count(("display_data", True)) == 1
    kernel.wait_until(lambda: not kernel.widgets, "its widgets to close")


def test_the_cells_text_stays_text(kernel):
    cell = kernel.start("'<b>' and hold_until('text')")
    kernel.wait_for_widgets("in native code")
    assert "&lt;b&gt;" in kernel.widget_markup()
    release(kernel, "text")
    cell.wait()


def test_a_badly_signed_click_or_interrupt_does_nothing(kernel):
    cell, session = kernel.start("hold_until('forged')"), kernel.client.session
    kernel.wait_until(lambda: kernel.buttons("Cancel"))
    key, session.key = session.key, b"not the key"
    kernel.click("Cancel")
    kernel.client.control_channel.send(session.msg("interrupt_request", {}))
    session.key = key
    kernel.wait_for_requests()
    release(kernel, "forged")
    assert cell.wait().status == "ok"


def test_the_first_stop_says_once_what_a_second_will_do(kernel):
    cell = kernel.start_stuck(HOLDS_THE_GIL, stop_on_error=False)
    kernel.stop()
    cell.wait_for_advice("go back to how they were")
    kernel.stop_again()
    assert sum("did not stop" in str(each) for each in cell.wait().all_displays) == 1


def test_steady_clicking_forces(kernel):
    cell = kernel.start_stuck(HOLDS_THE_GIL, stop_on_error=False)

    def press():
        kernel.stop()
        kernel.listen_for(0.2)
        return cell.replies

    kernel.wait_until(press)
    assert "as they were before it" in cell.wait().stdout


def test_a_double_click_does_not(kernel):
    cell = kernel.start_stuck(HOLDS_THE_GIL, stop_on_error=False)
    kernel.stop()
    time.sleep(0.05)  # or the system would merge the two
    kernel.stop()
    cell.wait_for_advice()  # which a forced cell does not say
    kernel.stop_again()
    cell.wait()


@pytest.mark.parametrize(
    "line", ["deadlock()", "(t := threading.Thread(target=deadlock)).start(); t.join()"]
)
def test_a_deadlock_is_forced(kernel, line):
    count, cell = kernel.value("next(rows)"), kernel.start(f"next(rows)\n{line}")
    kernel.wait_for_widgets("in native code at line 2")
    kernel.stop()
    kernel.stop_again()
    assert "as they were before it" in cell.wait().stdout
    assert "It was stuck in native code at line" in cell.stdout
    assert kernel.value("next(rows)") == count + 1


def test_a_kernel_that_crashes_as_it_salvages_costs_only_the_salvage(kernel):
    kernel.run("class Crashes:\n    def __reduce__(self): ctypes.string_at(0)")
    assert "as they were before it" in force(kernel, "made = Crashes()").stdout


def test_a_force_while_the_cells_own_error_is_formatted_hides_nothing(kernel):
    kernel.run(
        "class Slow(Exception):\n"
        "    def _render_traceback_(self):\n"
        "        if not os.path.exists('formatted'):\n"
        "            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "            open('formatted', 'w').close(); held.usleep(2_500_000)\n"
        "            signal.pthread_sigmask(signal.SIG_SETMASK, [])\n"
        "        return ['my own error']"
    )
    cell = kernel.start("made = 1\nraise Slow()", stop_on_error=False)
    kernel.wait_until((kernel.folder / "formatted").exists)
    kernel.stop()
    kernel.stop_again()
    assert (cell.wait().ename, cell.traceback) == ("Slow", "my own error")
    assert kernel.value("made") == 1


def to_each_descendant(kernel):
    for process in kernel.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # a snapshot ends with its cell
            process.send_signal(signal.SIGINT)


WAYS = {
    "group": lambda kernel: os.killpg(kernel.pid, signal.SIGINT),
    "first pid": lambda kernel: os.kill(kernel.pid, signal.SIGINT),
    "each descendant": to_each_descendant,
    "message": lambda kernel: kernel.client.control_channel.send(
        kernel.client.session.msg("interrupt_request", {})
    ),
}


def check_interrupts(kernel, way):
    cell = kernel.start_stuck(HOLDS_THE_GIL, stop_on_error=False)
    WAYS[way](kernel)
    cell.wait_for_advice()
    WAYS[way](kernel)
    assert "as they were before it" in cell.wait().stdout
    cell = kernel.start(
        "import time; print('began', flush=True); time.sleep(600)", stop_on_error=False
    )
    cell.wait_for("began")
    WAYS[way](kernel)
    assert (cell.wait().ename, cell.text.count("was forced to stop")) == ("Cancelled", 0)


@pytest.mark.parametrize("way", WAYS)
def test_interrupts_work_however_they_come(kernel, way):
    check_interrupts(kernel, way)


@pytest.mark.parametrize("way", WAYS)
def test_they_do_after_a_late_load_and_then_through_the_waiter(start_kernel, way):
    kernel = start_kernel(load=False)
    kernel.run(START_A_THREAD + "%load_ext nbcancel")
    check_interrupts(kernel, way)
    check_interrupts(kernel, way)


@pytest.mark.parametrize("way", ["group", "first pid", "message"])
def test_a_cells_own_handler_runs_once_for_a_press(kernel, way):
    code = """calls = []; signal.signal(signal.SIGINT, lambda *_: calls.append(1))
print('began', flush=True)
while not calls: pass
time.sleep(0.2)"""
    cell = kernel.start(code, stop_on_error=False).wait_for("began")
    WAYS[way](kernel)
    cell.wait()
    assert kernel.value("calls") == [1]


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_the_cell_that_loads_it_can_be_forced(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel, load=False)
    for magic in ("load_ext", "reload_ext"):
        cell = force(kernel, f"kept = {magic!r}\n%{magic} nbcancel\nlost = 2")
        assert ("as they were before it" in cell.stdout, len(cell.outputs("error"))) == (True, 1)
        assert kernel.value("kept, 'lost' in dir()") == (magic, False)


def test_with_no_snapshot_the_first_stop_says_that_it_cannot_be_forced(start_kernel):
    kernel = start_kernel()
    kernel.run("%config NbCancel.snapshot = 'off'")
    cell = kernel.start_stuck(HOLDS_THE_GIL)
    kernel.stop()
    cell.wait_for_advice("cannot be forced until its native call returns")
