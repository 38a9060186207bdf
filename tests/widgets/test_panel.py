"""The buttons of the ``%steps`` panel."""

from tests.harness.waiting import wait_until_gone

BEGAN = "print('began', flush=True)\n"


def test_buttons_end_a_stuck_worker_and_reset_the_next_and_the_variables_stay(each_kernel):
    kernel = each_kernel
    kernel.run("import os; data = list(range(1000)); pid = os.getpid()\n%steps")
    kernel.run("%%step\nworker = os.getpid()")
    cell = kernel.start(f"%%step --name stuck\n{BEGAN}sum(range(10**12))", stop_on_error=False)
    cell.wait_for("began")
    kernel.click("Cancel", of="stuck")
    cell.wait_for_advice()
    kernel.click("Force stop")
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(kernel.value("worker"))
    kernel.run("%%step\nworker = os.getpid()")
    kernel.click("Reset devices")
    wait_until_gone(kernel.value("worker"))
    kernel.wait_for_widgets("nbcancel: cpu is ready")
    assert kernel.value("sum(data), pid == os.getpid()") == (499500, True)


def test_a_button_follows_its_steps_name(kernel):
    kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)\n%steps")
    kernel.wait_until(lambda: kernel.buttons("Cancel", of="get"))
    kernel.run("s.name = 'renamed'")
    kernel.click("Cancel", of="renamed")
    assert kernel.attempt("s.result()").ename == "StepCancelled"


def test_cancel_all(kernel):
    kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)\n%steps")
    cell = kernel.start(BEGAN + "while True: pass", stop_on_error=False).wait_for("began")
    kernel.click("Cancel all")
    assert cell.wait().ename == "Cancelled"
    assert kernel.attempt("s.result()").ename == "StepCancelled"


def test_a_reset_that_would_lose_something_asks_first(kernel):
    kernel.run("%steps")
    kernel.run("%%step\nrows = (n for n in range(3))")
    kernel.click("Reset devices")
    kernel.wait_until(lambda: "would lose: rows" in kernel.widget_text(), "the warning")
    kernel.click("Do not reset")
    kernel.wait_until(lambda: not kernel.buttons("Confirm reset"), "the question to go")
    assert kernel.run("%%step\nnext(rows)").result == "0"
    kernel.click("Reset devices")
    kernel.click("Confirm reset")
    kernel.wait_until(lambda: "freed" in kernel.widget_text().lower(), "the report")
    assert kernel.attempt("%%step\nnext(rows)").ename == "DeviceLost"


def test_names_and_errors_are_text(kernel):
    (shown,) = kernel.run("%steps").displays
    assert "application/vnd.jupyter.widget-view+json" in shown
    kernel.attempt("raise ValueError('\"><img src=x>')")
    kernel.wait_for_widgets('ValueError: "><img src=x>')
    kernel.start(
        "import threading, time\n"
        "threading.Thread(target=threading.Event().wait, name='<img b>').start()\n"
        "time.sleep(600)  # </code><img c>"
    )
    kernel.wait_for_widgets("</code><img c>.*thread <img b>")
    assert "<img" not in kernel.widget_markup()
