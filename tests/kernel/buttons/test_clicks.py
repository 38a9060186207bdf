"""Clicks on our buttons get past a busy cell, and nothing else does."""

import pytest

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
    kernel = each_kernel
    kernel.run("import nbcancel; session, q = nbcancel.get_session(), nbcancel.Queue()\n%steps")
    kernel.run("forged, signed = (session.submit(q.get, name=n) for n in ('alpha', 'beta'))")
    kernel.wait_until(lambda: kernel.buttons("Cancel", of=": alpha"), "its button")
    session = kernel.client.session
    key, session.key = session.key, b"not the key"
    kernel.click("Cancel", of=": alpha")
    session.key = key
    kernel.click("Cancel", of=": beta")  # clicks are handled in order
    assert kernel.attempt("signed.result()").ename == "StepCancelled"
    assert not kernel.value("forged.manager.is_cancelled")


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


def test_a_click_is_read_with_a_short_switch_interval_which_is_put_back(each_kernel):
    each_kernel.run("import sys, time; usual = 0.005; seen = []\n%steps")
    each_kernel.run(
        "from nbcancel.kernel.buttons.clicks import ClickRouter\n"
        "def noting(*args, real=ClickRouter._handler_for):\n"
        "    seen.append(sys.getswitchinterval())\n"
        "    return real(*args)\n"
        "ClickRouter._handler_for = noting"
    )
    cell = each_kernel.start_stuck("while True: pass")  # its button is shown before it runs
    each_kernel.click("Cancel all")  # the cell's own button is the supervisor's
    cell.wait()
    assert each_kernel.value("min(seen) < usual")
    each_kernel.wait_until(lambda: each_kernel.value("sys.getswitchinterval() == usual"))


def test_a_reloaded_page_gets_all_widgets_in_mid_cell(each_kernel):
    kernel = each_kernel
    kernel.run("import ipywidgets; mine = ipywidgets.Label('my label')\n%steps")
    kernel.start("print('began', flush=True)\nwhile True: pass").wait_for("began")
    content = {"comm_id": "page", "target_name": "jupyter.widget.control", "data": {}}
    opening = kernel.client.session.msg("comm_open", content, metadata={"version": "1.0.0"})
    kernel.client.shell_channel.send(opening)
    kernel.send_comm("page", {"method": "request_states"})
    states = str(kernel.wait_until(lambda: kernel.all_widget_states, "the states"))
    assert "my label" in states
    assert "Cancel all" in states
