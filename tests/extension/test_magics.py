"""``%cancel``, ``%wait``, and how all of our magics read their cells and arguments."""

import pytest

from tests.harness.shared import shared_kernel


def test_waiting_for_a_step_that_timed_out_shows_no_library_frames(kernel):
    kernel.run(
        "import nbcancel, threading\nbegan = threading.Event()\n"
        "def work():\n    began.set()\n    threading.Event().wait()\n"
        "step = nbcancel.get_session().submit(work)\nbegan.wait()\nstep.set_deadline(0.1)"
    )
    cell = kernel.attempt("%wait")
    assert cell.ename == "DeadlineExceeded"
    assert "in work()" in cell.traceback and "threading.py" not in cell.traceback


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run("import nbcancel, os; session = nbcancel.get_session()")
        yield kernel


@pytest.fixture
def three_steps(shared):
    """The shared kernel, in which the steps a, b and c wait for the queue q."""
    shared.run("q = nbcancel.Queue(); a, b, c = (session.submit(q.get, name=n) for n in 'abc')")
    yield shared
    shared.run("%cancel all --force\n%wait")


def test_cancel_takes_a_steps_number(three_steps):
    assert '("a")' in three_steps.run("%cancel {a.id}").stdout
    assert three_steps.attempt("%wait {a.id}").ename == "StepCancelled"


def test_a_bare_cancel_takes_the_latest_step(three_steps):
    assert '("c")' in three_steps.run("%cancel").stdout
    assert three_steps.value("[s.manager.is_cancelled for s in (a, b, c)]") == [False, False, True]


def test_cancel_all_takes_every_step(three_steps):
    three_steps.run("%cancel all --force\n%wait")
    assert three_steps.value("a.state, b.state, c.state") == ("cancelled",) * 3


def test_cancel_says_when_a_step_has_ended(shared):
    shared.run("step = session.submit(int); step.result()")
    assert "already ended: done" in shared.run("%cancel {step.id}").stdout


def test_cancel_says_when_nothing_is_running(shared):
    assert shared.run("%cancel all").stdout == "Nothing is running.\n"


def test_a_bare_wait_waits_for_every_step(three_steps):
    cell = three_steps.run("for n in range(3): q.put(n)\n%wait\na.done(), b.done(), c.done()")
    assert cell.result == "(True, True, True)"


def test_a_bare_wait_raises_a_steps_error_once(shared):
    shared.run("session.submit(divmod, 1, 0);")
    assert shared.attempt("%wait").ename == "ZeroDivisionError"
    shared.run("%wait")


def test_comments_may_stand_above_step(shared):
    shared.run("# train\n\n#| echo: false\n%%step --name fit\nthere = os.getpid()")
    assert shared.value("there != os.getpid()")


def test_comments_may_stand_above_timeout(shared):
    assert shared.attempt("# slow\n%%timeout 50ms\nwhile True: pass").ename == "DeadlineExceeded"


def test_a_traceback_counts_the_comments_above_a_magic(shared):
    assert "----> 4 1 / 0" in shared.attempt("# a\n%%timeout 1m\nx = 5\n1 / 0").traceback


def test_comments_may_not_stand_above_other_cell_magics(shared):
    assert shared.attempt("# as on a stock kernel\n%%time\n1").ename == "UsageError"


def test_a_magic_in_a_string_is_left_alone(shared):
    assert shared.run('"""\n%%step\n"""').result == repr("\n%%step\n")


def test_a_cell_is_named_after_its_first_line_that_is_no_import(kernel):
    kernel.run("import nbcancel  # here\nfrom os import (\n    sep,\n)\nx = sep")
    kernel.run("import os")
    names = kernel.value("[step.name for step in nbcancel.get_session().steps[:2]]")
    assert names == ["x = sep", "import os"]


@pytest.mark.parametrize(
    ("code", "is_work"),
    [
        *((f"%{magic}", False) for magic in ("steps", "wait", "take", "devices", "reset_devices")),
        ("# tidy up\n%cancel all\n\n%wait", False),
        ("%wait\nx = 1", True),
        ("%wait\n%pwd", True),
        ("%%timeout 1m\nx = 1", True),
        ("get_ipython().run_cell('%wait');", True),
    ],
)
def test_a_cell_with_only_our_line_magics_is_not_the_users_work(shared, code, is_work):
    number = shared.run(code).replies[0]["execution_count"]
    found = f"[s.is_users_work for s in session.steps if s.cell_number == {number}]"
    assert shared.value(found) == [is_work]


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
        "        while not (step and step._wakeups): time.sleep(0.01)\n"
        "        waited_for.append(step.state)\n"
        "waited_for, step = [], None; step = nbcancel.get_session().submit(slow_to_stop)\n"
        "began.wait(); step.cancel()\n"
        "%wait"
    )
    assert kernel.value("waited_for, step.state") == (["cancelling"], "cancelled")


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
        ("%cancel 99", "cannot find '99'. Still running: step 2 "),
        ("%wait two", "cannot find 'two'"),
        ("%cancel ,", "cannot find ','"),
        ("%take --from", "--from needs a value"),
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


def test_help(shared):
    for magic in (
        "%steps",
        "%cancel",
        "%wait",
        "%take",
        "%%timeout",
        "%%step",
        "%devices",
        "%reset_devices",
    ):
        (page,) = shared.run(f"{magic}?").replies[0]["payload"]
        assert f"Usage: {magic}" in page["data"]["text/plain"]


def test_a_hash_in_a_name_is_no_comment(shared):
    cell = shared.attempt("%%step --name run#1 --timeout .1  # a comment\nwhile True: pass")
    assert '("run#1") timed out' in cell.evalue
