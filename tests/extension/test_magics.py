def test_a_timeout_cell_is_a_plain_cell(kernel):
    cell = kernel.run("%%timeout 2 Min\nimport asyncio\nx = await asyncio.sleep(0, 3)\nx + 1")
    assert (cell.result, kernel.value("x")) == ("4", 3)
    assert kernel.run("%%timeout 1m\n%%time\nx * 2").result == "6"
    assert "----> 3 1 / 0" in kernel.attempt("%%timeout 1m\nx = 5\n1 / 0").traceback


def test_a_timeout_ends_the_cell(each_kernel):
    each_kernel.run("import asyncio, nbcancel, time\n%config NbCancel.grace = '100ms'")
    for body in (
        "time.sleep(600)",
        "await asyncio.sleep(600)",
        "%%time\nwhile True: pass",
        "%%timeout 1h\nwhile True: pass",
        "while True:\n  try: time.sleep(1)\n  except: pass",
    ):
        cell = each_kernel.attempt(f"%%timeout 100 ms\n{body}")
        assert cell.ename == "DeadlineExceeded"
        assert cell.evalue.endswith("timed out after 100 ms")
        assert each_kernel.value("nbcancel.get_session().steps[-2].state") == "timed_out"


def test_a_timeout_cancels_a_regular_expression_and_rolls_nothing_back(each_kernel):
    each_kernel.run("import os, re, nbcancel\n%config NbCancel.grace = 60")
    pid, endless = each_kernel.value("os.getpid()"), "re.match('(a+)+$', 'a' * 99 + 'b')"
    for number, snapshot in enumerate(("auto", "off")):
        each_kernel.run(f"%config NbCancel.snapshot = {snapshot!r}")
        cell = each_kernel.attempt(f"before = {number}\nwith nbcancel.timeout(0.2):\n    {endless}")
        assert cell.ename == "DeadlineExceeded"
        assert each_kernel.attempt(f"%%timeout 200ms\n{endless}").ename == "DeadlineExceeded"
        assert each_kernel.value("before, os.getpid()") == (number, pid)


def test_one_stop_ends_a_regular_expression_in_a_worker(kernel):
    kernel.run("import re, pandas as pd\ntexts = pd.Series(['a' * 99 + 'b'])")
    cell = kernel.start_stuck("%%step\nbefore = 1\ntexts.map(lambda s: re.match('(a+)+$', s))")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert "in <lambda>" in cell.traceback and ".pyx" not in cell.traceback
    assert kernel.value("before") == 1


def test_waiting_for_a_step_that_timed_out_shows_no_library_frames(kernel):
    kernel.run(
        "import nbcancel, threading\nbegan = threading.Event()\n"
        "def work():\n    began.set()\n    threading.Event().wait()\n"
        "step = nbcancel.get_session().submit(work)\nbegan.wait()\nstep.set_deadline(0.1)"
    )
    cell = kernel.attempt("%wait")
    assert cell.ename == "DeadlineExceeded"
    assert "in work()" in cell.traceback and "threading.py" not in cell.traceback


def test_comments_may_stand_above_our_cell_magics(kernel):
    kernel.run("import os")
    kernel.run("# train\n\n#| echo: false\n%%step --name fit\nthere = os.getpid()")
    assert kernel.value("there != os.getpid()")
    assert kernel.attempt("# slow\n%%timeout 50ms\nwhile True: pass").ename == "DeadlineExceeded"
    assert "----> 4 1 / 0" in kernel.attempt("# a\n%%timeout 1m\nx = 5\n1 / 0").traceback
    assert kernel.attempt("# as on a stock kernel\n%%time\n1").ename == "UsageError"
    assert kernel.run('"""\n%%step\n"""').result == repr("\n%%step\n")


def test_the_default_deadline_and_what_replaces_it(start_kernel):
    kernel = start_kernel(arguments=["--NbCancel.timeout=2s"])
    kernel.run("%%timeout 0\nimport nbcancel, time; session = nbcancel.get_session()")
    kernel.run("%%timeout 0\ns = session.submit(nbcancel.Queue().get)")
    kernel.run("%%timeout 0\nsession.run(time.sleep, 2.2)")
    assert kernel.attempt("time.sleep(600)").ename == "DeadlineExceeded"
    assert kernel.attempt("%%timeout 1m\n%wait").evalue.startswith("step 3 ")
    kernel.run("%%timeout 0\nassert s.state == 'timed_out'\n%config NbCancel.timeout = 0")
    kernel.run("time.sleep(2.2)")


def test_cancel_and_wait(kernel):
    kernel.run("import nbcancel; session = nbcancel.get_session(); q = nbcancel.Queue()")
    kernel.run("a, b, c = (session.submit(q.get, name=name) for name in 'abc')")
    assert '("a")' in kernel.run("%cancel {a.id}").stdout
    assert '("c")' in kernel.run("%cancel").stdout
    assert kernel.attempt("%wait {a.id}").ename == "StepCancelled"
    assert kernel.run("q.put(1)\n%wait\nb.result()").result == "1"
    assert "already ended: done" in kernel.run("%cancel {b.id}").stdout
    kernel.run("steps = [session.submit(q.get) for _ in range(3)]\n%cancel all --force\n%wait")
    assert kernel.value("{step.state for step in steps}") == {"cancelled"}
    assert kernel.run("%cancel all").stdout == "No step is running.\n"
    kernel.run("session.submit(divmod, 1, 0);")
    assert kernel.attempt("%wait").ename == "ZeroDivisionError"
    kernel.run("%wait")


def test_a_cell_is_named_after_its_first_line_that_is_no_import(kernel):
    kernel.run("import nbcancel  # here\nfrom os import (\n    sep,\n)\nx = sep")
    kernel.run("import os")
    names = kernel.value("[step.name for step in nbcancel.get_session().steps[:2]]")
    assert names == ["x = sep", "import os"]


def test_steps_go_by_name_too(kernel):
    kernel.run("import nbcancel; session = nbcancel.get_session(); q = nbcancel.Queue()")
    kernel.run("old, new = (session.submit(q.get, name='grid search') for _ in range(2))")
    kernel.run("%cancel grid search")
    assert kernel.attempt("%wait 'grid search'").ename == "StepCancelled"
    assert kernel.value("old.state, new.state") == ("running", "cancelled")


def test_a_bare_wait_does_not_raise_for_a_step_that_was_being_cancelled(kernel):
    kernel.run(
        "import nbcancel, threading, time; began = threading.Event()\n"
        "def slow_to_stop():\n"
        "    with nbcancel.shield():\n"
        "        began.set()\n"
        "        while not (step and step._bells): time.sleep(0.01)\n"
        "step = None; step = nbcancel.get_session().submit(slow_to_stop)\n"
        "began.wait(); step.cancel()\n"
        "%wait"
    )
    assert kernel.value("step.state") == "cancelled"


def test_stop_cancels_all_that_wait_is_waiting_for(kernel):
    kernel.run("import nbcancel; session = nbcancel.get_session()")
    kernel.run("steps = [session.submit(nbcancel.Queue().get) for _ in range(2)]")
    cell = kernel.start(
        "import threading, time\n"
        "def tell():\n"
        "    while not steps[0]._wakeups: time.sleep(0.01)\n"
        "    print('waiting', flush=True)\n"
        "threading.Thread(target=tell).start()\n"
        "%wait",
        stop_on_error=False,
    )
    cell.wait_for("waiting")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert kernel.value("[step.manager.is_cancelled for step in steps]") == [True, True]


def test_bad_input_gets_one_line_and_the_session_goes_on(kernel):
    kernel.run("import nbcancel; s = nbcancel.get_session().submit(nbcancel.Queue().get)")
    for code, cause in [
        ("%cancel 99", "no step '99'; unfinished steps: 2; latest finished steps: 1"),
        ("%wait two", "no step 'two'"),
        ("%cancel --hard", "unrecognized arguments: --hard"),
        ("%steps now", "unrecognized arguments: now"),
        ("%%timeout\nran = 1", "needs a duration"),
        ("%%timeout -5\nran = 1", "cannot be negative"),
        ("%%timeout soon\nran = 1", "cannot read the duration 'soon'"),
        ("%%step --timeout -5s\nran = 1", "cannot be negative"),
        ("%%step --device tpu\nran = 1", "kernel, cpu"),
        ("%%step --fast\nran = 1", "unrecognized arguments: --fast"),
        ("%%step --name 'open\nran = 1", "no closing quotation"),
        ("%%step --setup --background\nran = 1", "cannot be combined"),
        ("%reset_devices tpu", "'tpu'"),
    ]:
        cell = kernel.attempt(code)
        assert (cell.status, cell.text.count("\n")) == ("error", 1), code
        assert cause in cell.text
    assert "cannot read the duration" in kernel.attempt("%config NbCancel.timeout = 'x'").text
    assert kernel.value("s.state, 'ran' in globals()") == ("running", False)


def test_help(kernel):
    for magic in (
        "%steps",
        "%cancel",
        "%wait",
        "%%timeout",
        "%%step",
        "%devices",
        "%reset_devices",
    ):
        (page,) = kernel.run(f"{magic}?").replies[0]["payload"]
        assert f"Usage: {magic}" in page["data"]["text/plain"]


def test_a_deadline_covers_the_drawing_of_figures(kernel):
    kernel.run("import time; calls = []; hook = lambda: time.sleep(calls.pop() if calls else 0)")
    kernel.run("get_ipython().events.register('post_execute', hook)")
    assert kernel.attempt("%%timeout 100ms\ncalls = [1, 600]").ename == "DeadlineExceeded"
    assert kernel.value("calls") == [1]


def test_a_hash_in_a_name_is_no_comment(kernel):
    cell = kernel.attempt("%%step --name run#1 --timeout .1  # a comment\nwhile True: pass")
    assert '("run#1") timed out' in cell.evalue
