"""What must work in a sandbox. Each check takes a kernel, which it leaves fit for the next."""

import psutil

from tests.harness.stuck import FREES_THE_GIL, HOLDS_THE_GIL, SEGFAULTS, crash
from tests.harness.waiting import wait_until_gone

_SETUP = "import os, subprocess, sys, time, numpy; kept = [1]\n%config NbCancel.grace = 1"


def _stuck(kernel, code):
    """Start a cell, and wait until its last line computes, in whichever process that is."""
    (marker := kernel.folder / "pid").write_text("")
    *first, last = code.split("\n")
    say_pid = "os.write(fd := os.open('pid', os.O_WRONLY), b'%d' % os.getpid()); os.close(fd)"
    cell = kernel.start("\n".join([*first, say_pid, last]), stop_on_error=False)
    kernel.wait_until(lambda: cell.ended or marker.read_text(), f"{cell} to begin")
    assert not cell.ended, cell.traceback
    process = psutil.Process(int(marker.read_text()))
    before = process.cpu_times().user
    kernel.wait_until(lambda: process.cpu_times().user > before + 0.1, "it to compute")
    return cell, process.pid


def _force(kernel, code):
    cell, pid = _stuck(kernel, code)
    kernel.stop()
    kernel.stop_again()
    assert cell.wait().ename == "Cancelled", cell.traceback
    assert kernel.value("kept") == [1]
    return cell, pid


def commands(kernel):
    cell = kernel.run(
        "print(subprocess.run(['echo', 'one'], capture_output=True, text=True).stdout)\n"
        "print(os.system('exit 3') >> 8)"
    )
    assert cell.text.split() == ["one", "3"]


def shell_escape(kernel):
    assert kernel.run("!echo two").text.split() == ["two"]


def stop(kernel):
    cell = kernel.start("print('began', flush=True); time.sleep(600)", stop_on_error=False)
    cell.wait_for("began")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"


def stop_of_a_child(kernel):
    code = "print(subprocess.Popen(['sleep', '600']).pid, 'began', flush=True); time.sleep(600)"
    cell = kernel.start(code, stop_on_error=False).wait_for("began")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(int(cell.stdout.split()[0]))


def stop_of_a_daemon(kernel):
    code = "os.system('setsid sleep 600 & echo $! >daemon'); print('began', flush=True)"
    cell = kernel.start(f"{code}; time.sleep(600)", stop_on_error=False).wait_for("began")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    wait_until_gone(int((kernel.folder / "daemon").read_text()))


def timeout(kernel):
    assert kernel.attempt("%%timeout 50ms\ntime.sleep(600)").ename == "DeadlineExceeded"


def cancel_button(kernel):
    kernel.run("%steps")
    cell = kernel.start("print('pressed', flush=True); time.sleep(600)", stop_on_error=False)
    cell.wait_for("pressed")
    kernel.click("Cancel", of="pressed")
    assert cell.wait().ename == "Cancelled"


def force_with_the_gil_held(kernel):
    assert "was stuck in native code" in _force(kernel, HOLDS_THE_GIL)[0].stdout


def force_with_the_gil_free(kernel):
    assert "was stuck in native code" in _force(kernel, FREES_THE_GIL)[0].stdout


def crashes(kernel):
    assert "SIGSEGV" in crash(kernel, f"kept.clear()\n{SEGFAULTS}").evalue
    crash(kernel, "kept.clear(); os._exit(3)")
    assert kernel.value("kept") == [1]


def step(kernel):
    cell = kernel.run("%%step\nos.write(1, b'said'); big = numpy.ones(4_000_000) * kept[0]")
    assert ("said" in cell.stdout, kernel.value("int(big.sum())")) == (True, 4_000_000)


def forced_step(kernel):
    start = "print(subprocess.Popen(['sleep', '600']).pid, file=open('child', 'w'), flush=True)"
    _, worker = _force(kernel, f"%%step\n{start}\n{HOLDS_THE_GIL}")
    wait_until_gone(worker, int((kernel.folder / "child").read_text()))


def crashed_step(kernel):
    assert kernel.attempt(f"%%step\nkept.clear(); {SEGFAULTS}").ename == "DeviceLost"
    assert kernel.run("%%step\nkept").result == "[1]"


def full_reset(kernel):
    kernel.run("__import__('gc').callbacks.append(slice)")  # which no restart carries
    before, said = kernel.value("hash('text')"), kernel.run("%reset_devices --deep --yes").text
    assert kernel.value("kept, slice in __import__('gc').callbacks") == ([1], False)
    assert ("strings in a set" in said) == (kernel.value("hash('text')") != before)


#: These need no supervisor, no fork and no /proc.
ALWAYS = [commands, stop, stop_of_a_child, timeout, cancel_button, step, forced_step, crashed_step]
ALWAYS += [force_with_the_gil_free, full_reset]
SUPERVISED = [force_with_the_gil_held, crashes]
#: The commands come again, as a recovery must not break them.
EVERYTHING = [*ALWAYS, *SUPERVISED, commands, shell_escape, stop_of_a_daemon]


def take(kernel, checks):
    kernel.run(_SETUP)
    for check in checks:
        check(kernel)


def abilities(kernel):
    return kernel.run("%devices").stdout.splitlines()[-1]
