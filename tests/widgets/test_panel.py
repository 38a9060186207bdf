import pytest

from tests.harness.waiting import wait_until_gone

BEGAN = "print('began', flush=True)\n"


def test_cancel_works_while_a_cell_is_busy_and_others_are_queued(each_kernel):
    each_kernel.run("%steps")
    cell = each_kernel.start(BEGAN + "while True: pass", stop_on_error=False)
    queued = [each_kernel.start(f"print({number})") for number in range(3)]
    cell.wait_for("began")
    each_kernel.click("Cancel", of="began")
    assert cell.wait().ename == "Cancelled"
    assert [other.wait().stdout for other in queued] == ["0\n", "1\n", "2\n"]
    statuses = [m for m in each_kernel.strays.messages if m["msg_type"] == "status"]
    assert "comm_msg" not in [status["parent_header"].get("msg_type") for status in statuses]
    each_kernel.wait_until(lambda: not each_kernel.buttons("Cancel"), "its row to go")


def test_the_main_job(each_kernel):
    kernel = each_kernel
    kernel.run("import os; data = list(range(1000)); pid = os.getpid()\n%steps")
    first = kernel.run("%%step\nworker = os.getpid()")
    cell = kernel.start(f"%%step --name stuck\n{BEGAN}sum(range(10**12))", stop_on_error=False)
    cell.wait_for("began")
    kernel.click("Cancel", of="stuck")
    cell.wait_for("has not stopped")
    kernel.click("Force stop")
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(kernel.value("worker"))
    kernel.run("%%step\nworker = os.getpid()")
    kernel.click("Reset devices")
    wait_until_gone(kernel.value("worker"))
    announcement = first.text.split()[:2]
    kernel.wait_until(lambda: " ".join(announcement) in kernel.widget_text(), "the banner")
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
    kernel.click("Keep")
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


def test_the_users_own_widgets_wait_their_turn(each_kernel):
    each_kernel.run(
        "import ipywidgets; order = []; b = ipywidgets.Button(description='Mine')\n"
        "b.on_click(lambda _: order.append('click'))\n%steps"
    )
    code = f"try:\n  {BEGAN}  while True: pass\nfinally: order.append('cell')"
    each_kernel.start(code, stop_on_error=False).wait_for("began")
    each_kernel.click("Mine")
    each_kernel.click("Cancel all")
    assert each_kernel.value("order") == ["cell", "click"]


def test_a_badly_signed_click_does_nothing(each_kernel):
    each_kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)")
    each_kernel.run("%steps")
    session = each_kernel.client.session
    key, session.key = session.key, b"not the key"
    each_kernel.click("Cancel all")
    session.key = key
    assert each_kernel.value("s.state") == "running"


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_an_unknown_ipykernel_warns_once_and_the_rest_works(start_kernel, ipykernel):
    kernel = start_kernel(ipykernel, load=False)
    loading = kernel.run(
        "import warnings; warnings.simplefilter('always')\n"
        "k = get_ipython().kernel; stream, k.shell_stream = k.shell_stream, None\n"
        "%load_ext nbcancel\n%reload_ext nbcancel\nk.shell_stream = stream"
    )
    assert loading.stderr.count("buttons work only between cells") == 1
    kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)\n%steps")
    kernel.click("Cancel all")
    assert kernel.attempt("s.result()").ename == "StepCancelled"
    assert kernel.attempt("%%timeout 10ms\nwhile True: pass").ename == "DeadlineExceeded"


def test_a_click_is_read_in_haste_and_the_gils_turns_are_put_back(each_kernel):
    each_kernel.run("import sys, time; usual = 0.005; seen = []\n%steps")
    each_kernel.run(
        "from nbcancel.kernel.clicks import ClickRouter\n"
        "def noting(*args, real=ClickRouter._handler_for):\n"
        "    seen.append(sys.getswitchinterval())\n"
        "    return real(*args)\n"
        "ClickRouter._handler_for = noting"
    )
    cell = each_kernel.start("while True: pass")
    each_kernel.click("Cancel", of="while True")
    cell.wait()
    assert each_kernel.value("min(seen) < usual")
    each_kernel.wait_until(lambda: each_kernel.value("sys.getswitchinterval() == usual"))
