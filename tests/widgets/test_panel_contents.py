"""What the ``%steps`` panel says, and how little it sends."""

from datetime import timedelta

import psutil
import pytest

from tests.harness.waiting import is_alive, wait_until_gone

WORK = """import nbcancel, subprocess, threading, time
def work():
    threading.Thread(target=threading.Event().wait, name='loader').start()
    print(subprocess.Popen(['sleep', '600']).pid, flush=True)
    for _ in nbcancel.track(range(100_000)):
        threading.Event().wait(0.02)"""


@pytest.mark.parametrize("magic", ["%%timeout 1h", "%%step --timeout 1h"])
def test_a_running_step_shows_all_about_itself(kernel, magic):
    kernel.run("%config NbCancel.auto_panel = False\n%steps")
    kernel.run(WORK)
    cell = kernel.start(f"{magic}\nwork()", stop_on_error=False).wait_for("\n")
    child = kernel.wait_until(lambda: cell.stdout.strip(), "the child's pid")
    kernel.wait_for_widgets(
        r"running cell \[\d+\] work\(\) (kernel|cpu) \d+ s [\d,]+ of 100,000 about .* to go "
        r"deadline: 5\d min.* left line 6 in work threading.Event\(\).wait\(0.02\) "
        rf"in threading.Event.wait thread loader, process {child} \(sleep\)"
    )
    kernel.click("Cancel", of="work()")
    assert cell.wait().ename == "Cancelled"
    kernel.wait_for_widgets(
        r"Recent .* cancelled cell \[\d+\] work\(\).* Cancelled: cancelled by request"
    )


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("import asyncio\nawait asyncio.sleep(600)", r"line 2 await asyncio.sleep\(600\)"),
        ("!sleep 600", r"line 1 !sleep 600 process \d+ "),
        ("%%step\nx = 1\nsum(range(10**12))", r"in native code, last seen at line 3 sum\(range"),
        ("import time\n%time time.sleep(600)", r"line 2 %time time.sleep\(600\)"),
        ("%%capture\n\nimport time\ndef f():\n  time.sleep(600)\nf()", r"line 5 in f time.sleep"),
        ("%%step\n%%time\nimport time\ntime.sleep(600)", r"line 4 time.sleep"),
        ("%%step\n%%capture\nx = 1\nsum(range(10**12))", r"last seen at line 4 sum\(range"),
    ],
    ids=["awaiting", "command", "native code", "time", "capture", "in a worker", "held"],
)
def test_it_shows_the_line_that_a_cell_is_at(kernel, code, line):
    kernel.run("%steps")
    kernel.start(code)
    kernel.wait_for_widgets(line)


def test_each_way_to_end_has_a_shape_and_a_cause(kernel):
    kernel.run("%steps")
    for code in ("1", "1 / 0", "%%timeout 1ms\nwhile True: pass", "%%step\nimport os; os._exit(3)"):
        kernel.attempt(code)
    kernel.wait_for_widgets(
        "Recent ▲ lost .* DeviceLost: the cpu worker exited.* ◷ timed out .* timed out after 1 ms.*"
        " ✗ failed .* ZeroDivisionError: division by zero ✓ done"
    )


def test_a_device_shows_its_process_and_residents_once_it_has_started(kernel):
    kernel.run("%steps")
    kernel.wait_for_widgets(rf"ready kernel process {kernel.process().pid} .* MB ○ not started cpu")
    assert not kernel.buttons("Reset cpu")
    kernel.run("%%step\nimport os; rows = (n for n in range(3)); worker = os.getpid()")
    worker = kernel.value("worker")
    kernel.wait_for_widgets(rf"cpu process {worker} Recent memory, .* MB Only in the worker: rows")


def test_a_devices_reset_asks_again_if_it_would_now_cost_more(kernel):
    kernel.run("%steps")
    kernel.run("%%step\nimport os, time; rows = (n for n in range(3)); worker = os.getpid()")
    worker = kernel.value("worker")
    kernel.click("Reset cpu")
    kernel.wait_for_widgets("A reset would lose: rows")
    (first,) = kernel.wait_until(lambda: kernel.buttons("Confirm reset"), "the question")
    kernel.run("%%step --background --name late\ntime.sleep(600)")
    kernel.click("Confirm reset")
    kernel.wait_for_widgets(r'would lose: rows.*\nIt would cancel: cell \[\d+\] \("late"\)')
    kernel.wait_until(lambda: first not in kernel.widgets, "the old question to go")
    assert is_alive(worker)
    kernel.click("Confirm reset")
    kernel.wait_for_widgets(
        r"(?s)except rows\. Freed \d+ MB\.\nNot kept: rows.*\nCancelled: [^\n]*late"
    )
    wait_until_gone(worker)


def test_half_an_emoji_does_no_harm(kernel):
    kernel.run("import nbcancel\n%steps")
    cell = kernel.run(
        "step = nbcancel.get_session().submit(nbcancel.Queue().get, name=chr(0xD83D))"
    )
    kernel.click("Cancel", of=": ?")
    kernel.wait_for_widgets(r"cancelled step \d+ \? ")
    assert cell.text == ""


def test_cancel_all_says_when_there_is_nothing_to_cancel(kernel):
    kernel.run("%steps")
    kernel.click("Cancel all")
    kernel.wait_for_widgets("Nothing is running")


def test_an_idle_panel_sends_nothing_and_never_wakes(kernel):
    kernel.run("%steps")
    kernel.run("%%step\nimport threading")
    kernel.run("ids = [t.native_id for t in threading.enumerate() if t.name == 'nbcancel-panel']")
    painter = psutil.Process(*kernel.value("ids"))

    def is_still_for_a_second():
        before = painter.num_ctx_switches(), len(kernel.widget_messages)
        kernel.listen_for(1)
        return before == (painter.num_ctx_switches(), len(kernel.widget_messages))

    kernel.wait_until(is_still_for_a_second, "the panel to rest")
    assert is_still_for_a_second()


def test_a_thousand_steps_make_ten_messages_a_second_at_most(kernel):
    kernel.run("%config NbCancel.auto_panel = False")
    kernel.run("import nbcancel, time; session = nbcancel.get_session()\n%steps")
    kernel.run("%%step\npass")
    kernel.wait_until(lambda: kernel.buttons("Reset cpu"), "the device's button")
    kernel.widget_messages.clear()
    kernel.run("steps = [session.submit(time.sleep, 0.2, device='cpu') for _ in range(1000)]")
    kernel.wait_for_widgets(r"\d+ pending.* and 9\d\d more")
    kernel.wait_until(lambda: len(kernel.widget_messages) > 30, "many updates")
    kernel.click("Cancel all")
    kernel.wait_for_widgets("none is running")
    sent = sorted(header["date"] for header in kernel.widget_messages)
    spans = [last - first for first, last in zip(sent, sent[10:], strict=False)]
    assert min(spans) > timedelta(seconds=1)
    assert len(kernel.widget_markup()) < 20_000


def test_it_comes_back_after_all_widgets_were_closed(kernel):
    kernel.run("%steps")
    kernel.run("import ipywidgets; ipywidgets.Widget.close_all()")
    kernel.run("%steps")
    cell = kernel.start("while True: pass")
    kernel.click("Cancel", of="while True")
    assert cell.wait().ename == "Cancelled"
