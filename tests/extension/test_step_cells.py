"""``%%step``: output, errors, input, background and setup. Variables have their own tests."""

import re

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.waiting import wait_until_gone

BEGAN = "print('began', flush=True)\n"


@pytest.fixture
def kernel(kernel):
    kernel.run("%%step\npass")
    return kernel


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run("%%step\npass")
        yield kernel


def transcript(cell):
    """What a front end would draw, in order."""
    shown = []
    for message in cell.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream" and shown and shown[-1][0] == content["name"]:
            shown[-1] = (content["name"], shown[-1][1] + content["text"])
        elif kind == "stream":
            shown.append((content["name"], content["text"]))
        elif kind in ("display_data", "update_display_data", "execute_result"):
            shown.append((kind, sorted(content["data"]), content["data"].get("text/plain")))
        elif kind in ("clear_output", "error"):
            shown.append((kind, content.get("ename"), content.get("evalue")))
    return shown, cell.status, cell.ename


def test_output_is_the_same_as_a_plain_cells(each_kernel):
    kernel = each_kernel
    kernel.run("%%step\npass")
    kernel.run(
        "import asyncio, numpy as np, pandas as pd, matplotlib.pyplot as plt, warnings\n"
        "from IPython.display import HTML, clear_output\n"
        "np.set_printoptions(precision=2); pd.set_option('display.max_rows', 4)\n"
        "plt.rcParams['figure.figsize'] = (2, 1); warnings.filterwarnings('ignore', 'hush')\n"
        "class Mine(ValueError): pass"
    )
    for code in [
        "print('a'); display(HTML('<b>b</b>')); print('c'); 'd'",
        "1 + 1;",
        "None",
        "handle = display('old', display_id=True); handle.update('new'); del handle",
        "print('gone', flush=True); clear_output(wait=True)",
        "np.array([1 / 3])",
        "pd.DataFrame({'a': range(50)})",
        "plt.plot([1, 2]); print('drawn'); 7",
        "plt.plot([1, 2]); plt.show(); print('after')",
        "warnings.warn('hush')",
        "x = await asyncio.sleep(0, 5)\nx + 1",
        "t = asyncio.create_task(asyncio.sleep(0, 1))\nprint(await t); del t",
        "word = 'hi'\n!echo {word}",
        "listed = !echo there\nlisted",
        "%%capture held\nprint('hidden')",
        "print('before'); raise Mine('why')",
        "raise SystemExit",
        "1 +",
    ]:
        plain, step = kernel.attempt(code), kernel.attempt(f"%%step\n{code}")
        if plain.ename in ("SyntaxError", "SystemExit"):
            assert step.ename == plain.ename
        else:
            assert transcript(step) == transcript(plain), code


def test_a_line_magic_prints_and_binds(shared):
    assert "Wall time" in shared.run("%%step\n%time y = 6 * 7").stdout
    assert shared.value("y") == 42


def test_output_of_c_code_arrives(shared):
    assert "from C" in shared.run("%%step\nimport ctypes; ctypes.CDLL(None).puts(b'from C');").text


def test_a_warning_is_shown(shared):
    assert "UserWarning: mind" in shared.run("%%step\nimport warnings; warnings.warn('mind')").text


def test_a_progress_bar_is_shown(shared):
    cell = shared.run("%%step\nfrom tqdm import tqdm\nfor n in tqdm(range(3)): pass")
    assert "3/3" in cell.stderr


def test_output_can_be_captured(shared):
    shared.run("%%capture held\n%%step\nprint('hidden')")
    assert shared.value("held.stdout") == "hidden\n"


def test_a_result_that_is_a_variable_is_the_notebooks_own_object(shared):
    shared.run("rows = [1]")
    shared.run("%%step\nrows")
    assert shared.value("_ is rows")


def test_a_setting_comes_back_to_the_notebook(shared):
    shared.run("%%step\nimport numpy; numpy.set_printoptions(precision=1)")
    assert shared.run("numpy.array([0.123])").result == "array([0.1])"


def test_an_error_shows_the_cells_lines_and_its_cause(shared):
    shared.run("def helper(d):\n    return d['missing']")
    cell = shared.attempt(
        "%%step\nbound = 1\ntry:\n    helper({})\nexcept KeyError as e:\n"
        "    raise ValueError('outer') from e"
    )
    assert (cell.ename, shared.value("bound")) == ("ValueError", 1)
    for line in ("----> 4     helper({})", "return d['missing']", "----> 6     raise ValueError"):
        assert line in cell.traceback
    assert "nbcancel" not in cell.traceback
    assert "run_cell_magic" not in cell.traceback


def test_input(kernel):
    kernel.answers += ["Ada", "secret"]
    kernel.run("%%step\nimport getpass\nname, word = input('Name? '), getpass.getpass()")
    assert (kernel.value("name, word"), kernel.prompts[0]) == (("Ada", "secret"), "Name? ")
    assert kernel.attempt("%%step\ninput()", allow_stdin=False).ename == "StdinNotImplementedError"
    cell = kernel.start("%%step\ninput('Unanswered')")
    kernel.wait_until(lambda: "Unanswered" in kernel.prompts)
    kernel.stop()
    assert cell.wait().ename == "Cancelled"


def test_the_debugger_says_that_it_cannot_work(shared):
    assert "%debug does not work under %%step" in shared.attempt("%%step\n%debug").stderr


def test_a_widget_says_that_it_cannot_work(shared):
    cell = shared.run("%%step\nimport ipywidgets; display(ipywidgets.Button())")
    assert "widgets do not work under %%step" in cell.stderr
    assert list(cell.displays[0]) == ["text/plain"]


@pytest.mark.parametrize("stuck", ["while True: pass", "await asyncio.sleep(600)"])
def test_python_code_stops_at_once_and_keeps_what_it_bound(kernel, stuck):
    cell = kernel.start(
        f"%%step\nimport asyncio, os\nworker = os.getpid()\ntry:\n  {BEGAN}  {stuck}\n"
        "except KeyboardInterrupt: saved = True",
        stop_on_error=False,
    ).wait_for("began")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert kernel.run("%%step\nsaved, worker == os.getpid()").result == "(True, True)"


def test_one_stop_ends_a_regular_expression_in_a_worker(kernel):
    kernel.run("import re, pandas as pd\ntexts = pd.Series(['a' * 99 + 'b'])")
    cell = kernel.start_stuck("%%step\nbefore = 1\ntexts.map(lambda s: re.match('(a+)+$', s))")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert "in <lambda>" in cell.traceback and ".pyx" not in cell.traceback
    assert kernel.value("before") == 1


def test_native_code_ends_at_the_second_stop(each_kernel):
    kernel = each_kernel
    kernel.run("%%step\nimport os; worker = os.getpid(); data = [1]")
    cell = kernel.start(f"%%step\ndata.append(2)\n{BEGAN}sum(range(10**12))", stop_on_error=False)
    cell.wait_for("began")
    kernel.stop()
    cell.wait_for_advice()
    kernel.stop_again()
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(kernel.value("worker"))
    assert kernel.run("%%step\ndata").result == "[1]"


@pytest.mark.parametrize(
    "magics", ["%%step --timeout 200 ms", "%%timeout 200ms\n%%step", "%%step\n%%timeout 200ms"]
)
def test_a_timeout_ends_native_code(kernel, magics):
    kernel.run("%config NbCancel.grace = 0.1")
    assert kernel.attempt(f"{magics}\nsum(range(10**12))").ename == "DeadlineExceeded"


def test_a_crash_is_a_lost_step(kernel):
    cell = kernel.attempt("%%step --name crash\nimport ctypes; ctypes.string_at(0)")
    assert (cell.ename, "SIGSEGV" in cell.evalue) == ("DeviceLost", True)
    step = "__import__('nbcancel').get_session().steps[-2]"
    assert kernel.value(f"{step}.name, {step}.device, {step}.state") == ("crash", "cpu", "lost")
    assert kernel.run("%%step\n1").result == "1"


WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"


def test_a_background_step_writes_to_its_own_cell(each_kernel):
    kernel = each_kernel
    kernel.run("n = 1")
    cell = kernel.run(
        f"%%step --background\n{WAIT_FOR_GO}print('late'); display(n); result = n + 1"
    )
    kernel.run("n = 100")
    later = kernel.start(BEGAN + "while True: pass", stop_on_error=False).wait_for("began")
    kernel.stop()
    later.wait()
    assert kernel.run("%%step\n'not blocked'").result == "'not blocked'"
    waiting = kernel.run("open('go', 'w').close()\n%wait\nresult")
    assert (waiting.result, "late" in waiting.text) == ("2", False)
    assert cell.wait_for("late").displays[-1:] == [{"text/plain": "1"}]


def test_a_background_step_overwrites_nothing_newer(kernel):
    kernel.run(f"%%step --background\n{WAIT_FOR_GO}answer = 'old'; other = 1")
    (step,) = kernel.value(
        "[s.id for s in __import__('nbcancel').get_session().steps if s.is_background]"
    )
    waiting = kernel.run("answer = 'new'; open('go', 'w').close()\n%wait")
    assert "answer" in waiting.stderr
    withheld = f"__import__('nbcancel').get_session().step({step}).withheld"
    assert kernel.value(f"answer, other, {withheld}") == ("new", 1, {"answer": "old"})
    kernel.run("%take answer")
    assert kernel.value("answer") == "old"


def test_a_comprehensions_frame_shows_its_line(shared):
    traceback = shared.attempt("%%step\n[1 / n for n in [0]]").traceback
    assert set(re.findall("----> 2 (.*)", traceback)) == {"[1 / n for n in [0]]"}


def test_a_background_step_cannot_ask_for_input(shared):
    shared.run("%%step --background\ninput()").wait_for("does not work in a background cell")
    assert shared.attempt("%wait").ename == "StdinNotImplementedError"


def test_a_background_step_can_time_out(shared):
    shared.run("%%step --background --timeout 100ms\nwhile True: pass")
    assert shared.attempt("%wait").ename == "DeadlineExceeded"


def test_setup_cells_run_again_on_every_fresh_worker(kernel):
    kernel.run("%%step --setup\nimport os, sys\nsys.prepared = worker = os.getpid()\nrate = 0.1")
    first = kernel.value("worker")
    kernel.run("rate = 0.5")
    kernel.run("%reset_devices")
    assert kernel.value("worker") != first
    assert kernel.run("%%step\nsys.prepared == worker == os.getpid(), rate").result == "(True, 0.5)"
    kernel.run("%%step --background\nin_spare = sys.prepared == os.getpid()")
    assert kernel.run("%wait\nin_spare").result == "True"


def test_devices_lists_the_worker_and_its_residents(kernel):
    kernel.run("%%step\nimport os; worker = os.getpid(); rows = (n for n in range(3))")
    table = kernel.run("%devices").stdout
    assert re.search(rf"cpu .* {kernel.value('worker')}\b.* MB .*rows", table)
