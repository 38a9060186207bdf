"""A host's kernel is still the host's after each recovery, and its threads are not the user's."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness.kernel import Kernel
from tests.harness.recoveries import recover
from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import FREES_THE_GIL, force, report_of

SETUP = """import os, queue, sys, threading, time
def kernel(): return get_ipython().kernel
kept, jobs = [1, 2], queue.Queue()
sys.path.insert(0, os.getcwd()); os.mkdir('elsewhere'); os.chdir('elsewhere'); path = [*sys.path]"""
USERS_THREAD = "threading.Thread(target=lambda: time.sleep(600), name='mine', daemon=True).start()"
IDENTITY = """(
    [type(each).__module__ + '.' + type(each).__name__
     for each in (kernel().parent, kernel(), get_ipython())],
    kernel().region, kernel().parent.token, sys._xoptions.get('host'),
)"""
THE_HOSTS = (["__main__.App", "host.kernel.Kernel", "host.kernel.Shell"], "north", "t0ken", True)
THREADS = {"metrics", "watchdog", "listener"}


def hosted(folder, ipykernel):
    (credentials := folder / "credentials").write_text("t0ken")
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return {
        "ipykernel": ipykernel,
        "program": ["-X", "host", "-m", "host"],
        "arguments": ["-c", credentials.name, "--Kernel.region=north"],
        "env": {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
    }


def running(kernel):
    names = kernel.value("[each.name for each in threading.enumerate()]")
    return sorted(name for name in names if name in THREADS)


def are_at_work(kernel):
    kernel.run("kernel().metrics.beats = 0; kernel().parent.pulse.clear()")
    return kernel.wait_until(
        lambda: kernel.value("kernel().metrics.beats > 1 and bool(kernel().parent.pulse)")
    )


def recover_without_snapshot(kernel):
    kernel.run("%config NbCancel.snapshot = 'off'")
    report = report_of(force(kernel, stuck=FREES_THE_GIL))
    return report + kernel.run("%config NbCancel.snapshot = 'auto'").text


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def story(request, tmp_path_factory):
    """By way of recovery, how the kernel stood after it. They happen one after another."""
    folder = tmp_path_factory.mktemp("hosted")
    here = SimpleNamespace(mktemp=lambda name: folder)
    with shared_kernel(here, **hosted(folder, request.param)) as kernel:
        kernel.run(SETUP)
        seen = {}
        for way in ("force", "crash", "deep", "no snapshot"):
            kernel.run(USERS_THREAD)
            if way == "no snapshot":
                report = recover_without_snapshot(kernel)
            else:
                report = recover(kernel, way).report
            seen[way] = SimpleNamespace(
                losses=re.findall(
                    r"(?m)^(?:Not kept|nbcancel: trouble after the restart): (.*)", report
                ),
                identity=kernel.value(IDENTITY),
                running=running(kernel),
                are_at_work=are_at_work(kernel),
                notebook=kernel.value("kept, jobs.empty(), os.path.basename(os.getcwd())"),
                in_worker=kernel.run("%%step\nsum(kept)") if way == "deep" else None,
                has_path=kernel.value("sys.path == path"),
                serves=kernel.value("'served' in kernel().served[-1]"),
            )
        return seen


WAYS = pytest.mark.parametrize("way", ["force", "crash", "deep", "no snapshot"])
MINE = "the thread mine. Start it again."


@WAYS
def test_it_has_its_classes_and_arguments(story, way):
    assert story[way].identity == THE_HOSTS
    assert story[way].serves


@WAYS
def test_the_notebook_is_as_it_was(story, way):
    assert story[way].notebook == ([1, 2], True, "elsewhere")
    assert story[way].has_path


@pytest.mark.parametrize("way", ["force", "crash"])
def test_a_rollback_starts_its_plain_services_again(story, way):
    assert story[way].running == ["metrics", "watchdog"]
    assert story[way].are_at_work


def test_a_rollback_names_its_threads_apart_from_the_users(story):
    assert sorted(story["force"].losses) == [
        "the kernel's own thread listener. A full reset (%reset_devices --deep) starts it again.",
        "the progress of the kernel's own threads watchdog, metrics. "
        "They start again by themselves.",
        MINE,
    ]


@pytest.mark.parametrize("way", ["deep", "no snapshot"])
def test_a_restart_has_all_its_threads_and_names_only_the_users(story, way):
    assert story[way].running == sorted(THREADS)
    assert story[way].are_at_work
    assert story[way].losses == [MINE]


def test_a_step_cell_takes_nothing_of_the_host_along(story):
    cell = story["deep"].in_worker
    assert (cell.result, cell.text) == ("3", "")


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_the_variables_outlast_a_launcher_that_fails_the_second_time(tmp_path, ipykernel):
    with Kernel(tmp_path, **hosted(tmp_path, ipykernel)) as kernel:
        kernel.run("import os; kept = [1, 2]; os.remove('credentials')")
        report = recover(kernel, "deep").report
        assert re.search("what the kernel's launcher sets up .*FileNotFoundError", report)
        assert kernel.value("kept") == [1, 2]


@pytest.mark.parametrize("ipykernel", [6, 7])
def test_the_hosts_threads_make_a_load_late_which_no_user_can_help(tmp_path, ipykernel):
    with Kernel(tmp_path, load=False, **hosted(tmp_path, ipykernel)) as kernel:
        warning = kernel.run("%load_ext nbcancel").stderr
    assert "was loaded while the thread watchdog" in warning
    assert "first cell" not in warning


COLABS_SHELL_ESCAPE = """
def _monitor_process():
    try: print('began', flush=True); time.sleep(600)
    except KeyboardInterrupt: return 130
"""


def test_a_stop_that_colabs_shell_escape_swallows_ends_the_cell(kernel):
    kernel.run("import time; colab = {'__name__': 'google.colab._system_commands', 'time': time}")
    kernel.run(f"exec({COLABS_SHELL_ESCAPE!r}, colab)")
    cell = kernel.start("colab['_monitor_process']()\nprint('went on')").wait_for("began")
    kernel.stop()
    assert (cell.wait().ename, cell.stdout) == ("Cancelled", "began\n")
