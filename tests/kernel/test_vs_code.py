"""Stop in VS Code, which sends no second one."""

import os
import re
import signal

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, START_A_THREAD
from tests.harness.vs_code import QUERY, VSCode
from tests.harness.waiting import is_alive, wait_until

SECONDS = 1.6
BEFORE = """
import ctypes, nbcancel, os, signal, time
def hold_gil(): ctypes.PyDLL(None).system(b"sleep 2.2")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with shared_kernel(tmp_path_factory, kind=VSCode) as kernel:
        kernel.force_after(SECONDS)
        kernel.run(BEFORE)
        yield kernel


def stopped_once(kernel, code):
    cell = kernel.start_stuck(code)
    kernel.stop()
    assert cell.wait().ename == "Cancelled", cell.traceback
    assert not re.search("Stop again|second Stop|third time", cell.all_advice + cell.text)
    return cell


@pytest.mark.parametrize("stuck", [HOLDS_THE_GIL, FREES_THE_GIL], ids=["held", "free"])
def test_one_stop_forces_native_code(kernel, stuck):
    cell = stopped_once(kernel, f"lost = 1\n{stuck}")
    assert "will be forced" in cell.all_advice and "forcing it in 1 s\r" in cell.stderr
    assert "as they were before it" in cell.stdout
    assert not kernel.value("'lost' in dir()")


def test_it_does_in_a_worker(kernel):
    cell = stopped_once(kernel, f"%%step\n{HOLDS_THE_GIL}")
    assert re.search("ends the cpu worker.*will be forced", cell.all_advice)
    assert "forcing it" in cell.stderr


def test_the_cell_that_waits_for_a_background_step_has_the_countdown(kernel):
    began = "open('began behind', 'w').close()"
    kernel.run(f"%%step --background --name behind\n{began}\n{HOLDS_THE_GIL}")
    kernel.wait_until((kernel.folder / "began behind").exists, "the step to begin")
    cell = kernel.start("%wait behind")
    kernel.wait_for_widgets("%wait behind")
    kernel.stop()
    assert "will be forced" in cell.wait().all_advice and "forcing it" in cell.stderr


def test_it_does_if_the_cells_own_handler_cannot_run(kernel):
    cell = stopped_once(kernel, f"signal.signal(signal.SIGINT, print)\n{FREES_THE_GIL}")
    assert "as they were before it" in cell.stdout


@pytest.mark.parametrize(
    "code",
    [
        "try:\n  began(); time.sleep(600)\nfinally: time.sleep(2.2); print('done')",
        "try:\n  began(); time.sleep(600)\nexcept BaseException: pass\nhold_gil(); print('done')",
        "%%step\ntry:\n  began(); time.sleep(600)\nexcept: pass\nhold_gil(); print('done')",
        "with nbcancel.shield():\n  began(); time.sleep(0.7); hold_gil(); print('done')",
        "signal.signal(signal.SIGINT, lambda *_: None)\nbegan(); time.sleep(2.2); print('done')",
    ],
    ids=["cleans up", "holds the GIL for that", "does so in a worker", "shield", "own handler"],
)
def test_a_cell_that_has_responded_is_not_forced(kernel, code):
    cell = kernel.start(code.replace("began()", "print('began', flush=True)")).wait_for("began")
    kernel.stop()
    assert (cell.wait().ename, cell.stdout) == ("Cancelled", "began\ndone\n")
    assert "Force stop" in cell.all_advice
    told = cell.all_advice + cell.text
    assert not re.search("will be forced|forcing it|was forced|Stop again|third time", told)


@pytest.mark.parametrize("stuck", [HOLDS_THE_GIL, FREES_THE_GIL], ids=["held", "free"])
def test_force_stop_works_while_the_interrupt_is_pending(kernel, stuck):
    kernel.wait_until(lambda: not kernel.buttons("Force stop"), "an earlier cell's line to close")
    kernel.force_after(600)
    cell = kernel.start_stuck(stuck)
    kernel.stop()
    kernel.wait_for_widgets(r"forced in \d+ s")
    kernel.click("Force stop")
    assert "as they were before it" in cell.wait().stdout
    kernel.force_after(SECONDS)


def test_stop_ends_the_cells_own_children_and_no_others(kernel):
    kernel.run("""import multiprocessing, subprocess
server = subprocess.Popen(['sleep', '600'])
forked = multiprocessing.get_context('fork').Process(target=time.sleep, args=[600]); forked.start()
os.system('sleep 600 & echo $! > job')""")
    kernel.run("%%bash --bg --proc script\nexec sleep 600")
    kernel.run("%%step --background --name nap\n__import__('subprocess').run(['sleep', '600'])")
    earlier = kernel.value("server.pid, forked.pid, script.pid, int(open('job').read())")
    stopped_once(kernel, "own = subprocess.Popen(['sleep', '600'])\nwhile True: pass")
    assert kernel.value("own.poll()") == -signal.SIGINT
    assert all(map(is_alive, earlier))
    assert kernel.value("[s.state for s in nbcancel.get_session().other_steps()]") == ["running"]
    assert kernel.value("server.send_signal(signal.SIGINT) or server.wait()") == -signal.SIGINT
    kernel.run("forked.kill(); forked.join(); script.kill()\n%cancel nap")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_everything_ends_with_the_first_pid(tmp_path, number):
    with VSCode(tmp_path) as kernel:
        kernel.run("import signal, subprocess; subprocess.Popen(['sleep', '600'])")
        kernel.start_stuck(f"signal.signal(signal.SIGTERM, print)\n{HOLDS_THE_GIL}")
        processes = kernel.processes()
        os.kill(kernel.pid, number)
        wait_until(lambda: not any(is_alive(process.pid) for process in processes))


def test_one_stop_forces_after_a_late_load(tmp_path):
    with VSCode(tmp_path, load=False) as kernel:
        warning = kernel.run(START_A_THREAD + "%load_ext nbcancel").stderr
        assert re.search("was loaded while.*reaches the processes.*in the first cell", warning)
        assert "most crashes keep your variables" in kernel.run("%devices").stdout
        kernel.force_after(SECONDS)
        assert "as they were before it" in stopped_once(kernel, HOLDS_THE_GIL).stdout


def test_a_servers_kernel_knows_who_sent_the_last_cell_also_after_a_restart(tmp_path):
    def line():
        return kernel.run("%devices", **QUERY).stdout.splitlines()[-1]

    with VSCode(tmp_path, is_remote=True) as kernel:
        kernel.run("%reset_devices --deep --yes")
        assert line().endswith(
            ", VS Code: a plain cell can always be forced to stop; a crash keeps your variables; "
            "a full reset works; native code is forced 7 s after Stop."
        )
        kernel.cell_id = "0b8a5f0e-6f0c-4c57-9f4b-1f6f5d1f2a10"
        kernel.run("%config NbCancel.snapshot = 'off'")
        assert line().endswith(
            ", Jupyter: a plain cell can be forced to stop, unless it blocks all of Python "
            "(holds the GIL); "
            "a crash keeps your variables only under %%step; a full reset works."
        )
