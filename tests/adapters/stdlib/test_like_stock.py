"""Code that is never cancelled cannot tell that the hooks are there."""

import json
import os
import subprocess
import sys
import sysconfig
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nbcancel

# Each interpreter with the tests that were written for it. Debian 12's libpython3.11-testsuite
# lacks those of sqlite3, which a Python that was built from source has.
SUITES = {
    "/usr/bin/python3.11": Path("/usr/lib/python3.11/test"),
    sys.executable: Path(sysconfig.get_path("stdlib"), "test"),
}
RUNNER = Path(__file__).with_name("cpython_runner.py")

# The tests mostly sleep, so each module is cut into shares that run side by side.
SHARES = {
    "test_threading": 1,
    "test_subprocess": 1,
    "test_concurrent_futures": 3,
    "test_sqlite3": 1,
}


def suite_with(module):
    for python, suite in SUITES.items():
        if (suite / module).is_dir() or (suite / f"{module}.py").exists():
            return python, suite
    return None


def start(folder, hooks, module, share=0, shares=1, only=()):
    home = folder / uuid.uuid4().hex[:8]
    home.mkdir()
    python, suite = suite_with(module)
    # Through this link the tests count as the user's code, whose work a step owns.
    (home / "path").mkdir()
    (home / "path" / "test").symlink_to(suite)
    paths = [home / "path", Path(nbcancel.__file__).parent.parent]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    arguments = [hooks, f"test.{module}", str(share), str(shares), "outcomes.json", *only]
    with open(home / "log", "w") as log:
        process = subprocess.Popen(
            [python, RUNNER, *arguments],
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return process, home


def outcomes(runs):
    found = {}
    for process, home in runs:
        process.wait()
        assert (home / "outcomes.json").exists(), (home / "log").read_text()[-3000:]
        found |= json.loads((home / "outcomes.json").read_text())
    return found


@pytest.mark.timeout(900)
@pytest.mark.skipif(not all(map(suite_with, SHARES)), reason="needs CPython's tests")
def test_cpythons_own_tests_end_alike_with_the_hooks_on_and_off(tmp_path):
    runs = {
        (hooks, module): [start(tmp_path, hooks, module, i, shares) for i in range(shares)]
        for hooks in ("on", "off")
        for module, shares in SHARES.items()
    }
    results = {key: outcomes(started) for key, started in runs.items()}
    differences = {}
    for module in SHARES:
        on, off = results["on", module], results["off", module]
        passed = sum(outcome == "passed" for outcome, _ in on.values())
        print(f"{module}: {passed} of {len(on)} pass with the hooks on")
        assert on.keys() == off.keys() and passed > 150
        # Some time their waits, which a crowded machine upsets: those get a run to themselves.
        if unlike := [name for name in on if on[name][0] != off[name][0]]:
            print("alone again:", unlike)
            on, off = (outcomes([start(tmp_path, h, module, only=unlike)]) for h in ("on", "off"))
            differences |= {n: on[n][1] or off[n][1] for n in unlike if on[n][0] != off[n][0]}
    assert not differences, "\n".join(f"{name}\n{why}" for name, why in differences.items())


HOOKED = """
import _posixsubprocess, asyncio, concurrent.futures.process, concurrent.futures.thread
import joblib, multiprocessing.pool, os, signal, subprocess, sys, threading

def attributes():
    holders = [
        os, _posixsubprocess, subprocess, subprocess.Popen, threading.Thread, joblib.Parallel,
        asyncio.BaseEventLoop, multiprocessing.process.BaseProcess, multiprocessing.pool.Pool,
        concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor,
    ]
    found = {(holder.__name__, k): v for holder in holders for k, v in vars(holder).items()}
    return {**found, "hook": sys.unraisablehook, "finders": list(sys.meta_path)}

def changed():
    now = attributes()
    return sorted(str(key) for key in now.keys() | stock.keys() if now.get(key) != stock.get(key))

def child_group():
    code = "import os; print(os.getpgrp())"
    return int(subprocess.check_output([sys.executable, "-S", "-c", code]))

stock = attributes()
"""


def test_unloading_removes_every_hook(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(HOOKED)
    kernel.run("%load_ext nbcancel")
    assert len(kernel.value("changed()")) > 15
    assert kernel.value("child_group()") != kernel.process().pid
    kernel.run("%unload_ext nbcancel")
    assert kernel.value("changed()") == []
    assert kernel.value("child_group()") == kernel.process().pid


def test_errors_keep_their_tracebacks_and_threads_their_attributes(session):
    def files(error):
        return [frame.filename for frame in traceback.extract_tb(error.__traceback__)]

    def work():
        with ThreadPoolExecutor(1) as pool:
            in_pool = pool.submit(lambda: 1 / 0).exception()
        with pytest.raises(FileNotFoundError) as in_popen:
            subprocess.run(["/no/such/program"])
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
        return files(in_pool), files(in_popen.value), sorted(vars(thread))

    assert session.run(work) == work()
