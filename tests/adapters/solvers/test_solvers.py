"""Native code that has a SIGINT handler of its own, in real kernels."""

import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.adapters.solvers import problems
from tests.harness.recoveries import needs
from tests.harness.shared import shared_kernel

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

SETUP = """
import concurrent.futures, ctypes, nbcancel, os, signal, threading, time
from tests.adapters.solvers import problems
free, held = ctypes.CDLL({library!r}), ctypes.PyDLL({library!r})
"""
LATE = (
    "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    "%load_ext nbcancel"
)


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "handlers.so"
    source = Path(__file__).with_name("handlers.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return SETUP.format(library=str(library))


@pytest.fixture(scope="module")
def early(tmp_path_factory, setup):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run(setup)
        yield kernel


@pytest.fixture(scope="module")
def late(tmp_path_factory, setup):
    with shared_kernel(tmp_path_factory, load=False) as kernel:
        kernel.run(LATE)
        kernel.run(setup)
        yield kernel


@pytest.fixture(params=["early", "late"])
def either(request, early, late):
    return early if request.param == "early" else late


def stop_once(kernel, code, press=None, mark=None):
    """One press ends the cell, in the process that it began in."""
    before = kernel.process()
    if mark:
        (kernel.folder / mark).unlink(missing_ok=True)
    cell = kernel.start_stuck(code, stop_on_error=False)
    kernel.wait_until(lambda: not mark or cell.ended or (kernel.folder / mark).exists())
    (press or kernel.stop)()
    assert cell.wait().ename == "Cancelled", cell.text
    assert kernel.process() == before
    return cell


@pytest.mark.parametrize("library", ["free", "held"])
def test_a_solver_returns_its_result_and_the_loop_around_it_ends(early, library):
    for _ in range(2):
        stop_once(early, f"results = []\nwhile True: results.append({library}.solve(1))")
        assert early.value("results") == [42]


def test_one_that_jumps_out_of_its_handler_is_stopped_again_and_again(either):
    for _ in range(3):
        stop_once(either, "got = 0; got = held.solve_and_jump(); time.sleep(600)")
        assert either.value("got") == 42


def test_what_follows_a_solve_ends_too(early):
    stop_once(early, "def run(): global got; got = free.solve(1); time.sleep(600)\ngot = 0\nrun()")
    assert early.value("got") == 42


@pytest.mark.parametrize("library", ["free", "held"])
def test_one_that_does_not_stop_gets_one_sigint_and_two_presses_end_it(early, library):
    cell = early.start_stuck(f"{library}.solve(0)", stop_on_error=False)
    early.stop()
    cell.wait_for_advice()
    early.stop_again()
    assert (cell.wait().ename, "as they were before it" in cell.stdout) == ("Cancelled", True)


@pytest.mark.parametrize(
    "code",
    [
        "while True: free.leave_default()",
        "free.leave_handler()\nwhile True: pass",
        "signal.signal(signal.SIGINT, signal.SIG_DFL)\nwhile True: pass",
    ],
)
def test_what_a_library_leaves_behind_does_no_harm(early, code):
    stop_once(early, code)


@pytest.mark.parametrize("code", ["free.leave_default()", "signal.signal(2, signal.SIG_DFL)"])
def test_the_default_action_is_taken_away_where_stop_is_a_sigint(late, code):
    stop_once(late, f"{code}\nwhile True: pass")


def test_nor_on_an_idle_kernel(early):
    before = early.process()
    early.run(
        "def run():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    free.leave_default(); os.rename('go', 'gone')\n"
        "threading.Thread(target=run).start()"
    )
    (early.folder / "go").touch()
    early.wait_until((early.folder / "gone").exists)
    early.stop()
    assert early.process() == before


def test_a_cells_own_handler_is_not_run_for_the_second_press(early):
    code = "calls = []; signal.signal(2, lambda *_: calls.append(1))\nwhile True: pass"
    cell = early.start_stuck(code, stop_on_error=False)
    early.stop()
    cell.wait_for_advice()
    early.stop_again()
    assert (cell.wait().ename, early.value("calls")) == ("Cancelled", [1])


def test_an_event_loops_handler_is_run(start_kernel):
    kernel = start_kernel()
    cell = kernel.start(
        "import asyncio, os; heard = asyncio.Event()\n"
        "asyncio.get_running_loop().add_signal_handler(2, heard.set)\n"
        "os.mkdir('began'); await heard.wait(); print('heard')"
    )
    kernel.wait_until((kernel.folder / "began").exists)
    kernel.stop()
    assert (cell.wait().stdout, cell.ename) == ("heard\n", "Cancelled")


def test_a_solver_on_a_thread_gets_the_signal_there(early):
    stop_once(
        early, "with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(free.solve, 1)"
    )


def start_beside_another_threads_solver(kernel, prepare="pass"):
    """Press Stop on a cell that holds the GIL, and return it once it has outlived that."""
    cell = kernel.start_stuck(
        "solving = threading.Thread(target=free.solve, args=[1]); solving.start()\n"
        "while not nbcancel.cancel.sigint.library_of_handler(): time.sleep(0.01)\n"
        f"{prepare}\nheld.compute_until(b'done')",
        stop_on_error=False,
    )
    kernel.stop()
    kernel.wait_until(lambda: cell.ended or cell.all_advice)
    assert not cell.ended, cell.evalue
    return cell


def test_the_handler_of_another_threads_solver_is_not_run_on_the_main_one(early):
    cell = start_beside_another_threads_solver(early)
    (early.folder / "done").touch()
    assert cell.wait().ename == "Cancelled"
    assert "left behind" not in cell.stderr


def test_nor_if_that_thread_gets_little_cpu(start_kernel, setup):
    kernel = start_kernel()
    kernel.run(f"{setup}core = [min(os.sched_getaffinity(0))]")
    starve = (
        "os.sched_setaffinity(0, core); os.sched_setaffinity(solving.native_id, core); "
        "os.setpriority(os.PRIO_PROCESS, solving.native_id, 19)"
    )
    cell = start_beside_another_threads_solver(kernel, starve)
    kernel.stop_again()
    assert cell.wait().ename == "Cancelled"


def test_an_interrupt_that_the_cell_sends_on_later_is_no_second_press(early):
    cell = early.start(
        "got = []; old = signal.signal(2, lambda *_: got.append(1)); os.mkdir('deferring')\n"
        "while not os.path.exists('resend'): time.sleep(0.01)\n"
        "try: signal.signal(2, old); signal.raise_signal(2); time.sleep(600)\n"
        "except KeyboardInterrupt: print(got, nbcancel.context().is_forced)",
        stop_on_error=False,
    )
    early.wait_until((early.folder / "deferring").exists)
    early.stop()
    cell.wait_for_advice()
    (early.folder / "resend").touch()
    assert (cell.wait().stdout, cell.ename) == ("[1] False\n", "Cancelled")


def test_a_timeout_and_the_cancel_button_reach_a_solver(early):
    before = early.process()
    cell = early.attempt("%%timeout 0.5s\ngot = 0; got = free.solve(1)")
    assert (cell.ename, early.value("got"), early.process()) == ("DeadlineExceeded", 42, before)
    stop_once(early, "free.solve(1); time.sleep(600)", lambda: early.click("Cancel"))


def test_a_widgets_callback_gets_sigint_as_on_a_stock_kernel(early):
    early.run(
        "import ipywidgets; button = ipywidgets.Button(description='Solve')\n"
        "button.on_click(lambda _: print('got', free.solve(1)))"
    )
    before = early.cpu_seconds()
    early.click("Solve")
    early.wait_until(lambda: early.cpu_seconds() > before + 0.4)
    early.stop()
    early.strays.wait_for("got 42")


def test_a_child_that_native_code_started_still_gets_sigint(early):
    start = "libc = ctypes.CDLL(None); libc.popen.restype = ctypes.c_void_p"
    cell = early.start(f"{start}\nlibc.popen(b'exec sleep 601', b'r'); time.sleep(600)")

    def find():
        return [each for each in early.processes() if each.cmdline() == ["sleep", "601"]]

    (child,) = early.wait_until(find)
    early.stop()
    cell.wait()
    early.wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert early.value(f"os.waitpid({child.pid}, 0)[1]") == signal.SIGINT


@needs("z3")
class TestZ3:
    def test_one_press_ends_a_loop_around_it(self, early):
        early.run("solver = problems.z3()")
        stop_once(early, "results = []\nwhile True: results.append(str(solver.check()))")
        assert early.value("results") == ["unknown"]

    def test_two_are_enough_after_a_late_load(self, late):
        late.run("solver = problems.z3()")
        before = late.process()
        cell = late.start_stuck("while True: solver.check()", stop_on_error=False)
        late.stop()
        late.wait_until(lambda: cell.ended or cell.all_advice)
        if not cell.ended:
            late.stop_again()
        assert (cell.wait().ename, late.process()) == ("Cancelled", before)

    def test_another_steps_solve_goes_on(self, early):
        early.run("solver = problems.z3()")
        cell = early.attempt(
            "other = nbcancel.get_session().submit(solver.check)\n"
            "while not nbcancel.cancel.sigint.library_of_handler(): time.sleep(0.01)\n"
            "with nbcancel.timeout(0.01): free.compute(500)"
        )
        assert (cell.ename, early.value("other.state")) == ("DeadlineExceeded", "running")
        early.run("solver.interrupt(); other.result()")

    def test_one_press_stops_it_in_a_worker(self, early):
        worker = "%%step\npid = os.getpid(); problems.z3(); pass"
        early.run(worker)
        before = early.value("pid")
        stop_once(early, "%%step\nmine = problems.z3()\nwhile True: mine.check()")
        early.run(worker)
        assert early.value("pid") == before


@needs("pysat")
class TestPySat:
    NAMES = ("gc3", "gc4", "g3", "g4", "g42", "mcb", "mcm", "mpl", "mg3", "mc", "m22", "mgh")

    @pytest.mark.parametrize("name", NAMES)
    def test_its_answers_are_those_of_stock(self, early, name):
        assert early.value(f"problems.pysat_answers({name!r})") == problems.pysat_answers(name)

    @pytest.mark.parametrize("name", NAMES)
    def test_a_stopped_solve_has_no_answer_and_the_next_is_right(self, early, name):
        early.run(f"solver, answer = problems.pysat({name!r}), 'none'")
        cell = early.attempt("%%timeout 0.05s\nanswer = solver.solve()")
        assert (cell.ename, "was forced" in cell.text) == ("DeadlineExceeded", False)
        # After an interrupt that was not cleared, this would be None.
        later = "solver.solve_limited(problems.PIGEONS_SHARE)"
        assert early.value(f"answer, {later}") == ("none", False)

    def test_one_press_ends_a_loop_that_catches_its_error(self, either):
        either.run("solver = problems.pysat()")
        for call in ("solve", "solve_limited"):
            stop_once(either, f"while True: exec('try: solver.{call}()\\nexcept Exception: pass')")

    def test_another_thread_does_not_get_at_a_solver_in_the_middle_of_a_solve(self, early):
        early.run(
            "solver, done = problems.pysat(), threading.Event()\n"
            "def meddle():\n"
            "    while not os.path.exists('meddle'): time.sleep(0.01)\n"
            "    os.remove('meddle'); solver.interrupt(); done.set()\n"
            "threading.Thread(target=meddle).start()"
        )
        cell = early.start_stuck("solver.solve()", stop_on_error=False)
        (early.folder / "meddle").touch()
        early.wait_until(lambda: not (early.folder / "meddle").exists())
        early.listen_for(0.5)
        early.stop()
        assert (cell.wait().ename, early.value("done.wait(60)")) == ("Cancelled", True)

    def test_it_does_if_the_solve_expects_that(self, early):
        early.run("solver = problems.pysat(); threading.Timer(0.1, solver.interrupt).start()")
        assert early.value("solver.solve_limited(expect_interrupt=True)") is None

    def test_threads_that_share_a_solver_get_right_answers(self, early):
        assert early.value("problems.pysat_shared()") == [False] * 40


@needs("ortools")
class TestCpSat:
    def test_it_keeps_its_best_solution_and_its_parameters(self, either):
        either.run(
            "solver, model = problems.cp_sat(), problems.ruler(); was = str(solver.parameters)"
        )
        stop_once(
            either, "got = []\nwhile True: got.append(solver.solve(model).name)", mark="solved"
        )
        assert either.value("got, solver.objective_value > 0") == (["FEASIBLE"], True)
        assert either.value("str(solver.parameters) == was")

    def test_a_loop_of_short_solves(self, either):
        either.run("solver, model = problems.cp_sat(), problems.ruler(3); solver.solve(model)")
        for _ in range(3):
            stop_once(either, "while True: solver.solve(model)")

    def test_a_pool_of_solves(self, either):
        either.run("model = problems.ruler(); pool = concurrent.futures.ThreadPoolExecutor(2)")
        cell = stop_once(
            either, "list(pool.map(lambda _: problems.cp_sat().solve(model), range(9)))"
        )
        either.run("pool.shutdown()")
        assert "left behind" not in cell.stderr


@needs("ortools")
def test_a_pool_of_pywraplp_solves(early):
    early.run("solvers = [problems.linear(), problems.linear()]")
    early.run("pool = concurrent.futures.ThreadPoolExecutor(2)")
    cell = stop_once(early, "list(pool.map(lambda solver: solver.Solve(), solvers))")
    assert "left behind" not in cell.stderr
    early.run("pool.shutdown()")


@needs("highspy")
def test_highs_keeps_its_solution_and_its_loop_ends(start_kernel):
    kernel = start_kernel()  # OR-Tools has a HiGHS of its own, and the two do not load together
    kernel.run("from tests.adapters.solvers import problems; solver = problems.highs()")
    stop_once(kernel, "got = []\nwhile True: got.append(solver.solve())", mark="solved")
    got = kernel.value("len(got), solver.getModelStatus().name, solver.getSolution().value_valid")
    assert got == (1, "kInterrupt", True)
