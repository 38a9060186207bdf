"""The places where a step can run, behind one interface, so that each case is tried in all."""

import asyncio
import contextlib
import inspect
import sys
import textwrap
import threading
import types
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from dataclasses import dataclass
from pathlib import Path

import nbcancel
from nbcancel.cancel import Level
from tests.harness.waiting import wait_until

GRACE = 1

# Work calls `mark` to say how far it has come. The file holds its pid.
PRELUDE = """
import asyncio, concurrent.futures, multiprocessing, multiprocessing.pool, os, queue
import signal, socket, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import nbcancel

def mark(name):
    part = f"{name}.{threading.get_native_id()}.part"  # several threads may set one mark
    with open(part, "w") as file:
        file.write(str(os.getpid()))
    os.replace(part, f"{name}.mark")

def marked(name):
    return os.path.exists(f"{name}.mark")

def wait_for(name):
    while not marked(name):
        time.sleep(0.005)

def spin(name):
    try:
        mark(name)
        while True:
            time.sleep(0.002)
    finally:
        mark(f"{name}-ended")

def hold_the_gil(name):
    mark(name)
    sum(range(10**13))

async def tick(name):
    try:
        mark(name)
        while True:
            await asyncio.sleep(0.002)
    finally:
        await asyncio.sleep(0.05)
        mark(f"{name}-ended")

def shell(name, then="exec sleep 600"):
    return f"sh -c 'echo $$ > {name}.part; mv {name}.part {name}.mark; {then}'"

def stopped(future):
    return future.cancelled() or isinstance(future.exception(0), nbcancel.StepCancelled)
"""


@dataclass
class Outcome:
    notes: str
    text: str = ""


class Host:
    folder: Path
    keeps_its_loop = False

    def marked(self, *names):
        return all((self.folder / f"{name}.mark").exists() for name in names)

    def pid(self, name):
        return int((self.folder / f"{name}.mark").read_text())

    def mark(self, name):
        (self.folder / f"{name}.mark").write_text("0")


class KernelHost(Host):
    def __init__(self, kernel, magic=""):
        self.kernel = kernel
        self.magic = magic
        self.keeps_its_loop = not magic
        kernel.run(f"%config NbCancel.grace = {GRACE}")
        kernel.run(PRELUDE)

    def enter(self, folder):
        self.folder = folder
        self.kernel.run(f"os.chdir({str(folder)!r})")

    def run(self, code):
        return self.kernel.run(self.magic + textwrap.dedent(code))

    def stop(self, code, *marks, then=None, force=False):
        """Run ``code``, and press Stop once it has made the marks. ``then`` runs after that."""
        cell = self.kernel.start(self.magic + textwrap.dedent(code), stop_on_error=False)
        self.kernel.wait_until(lambda: self.marked(*marks) or cell.ended, f"the marks {marks}")
        assert not cell.ended, cell.traceback or cell.text
        self.kernel.stop()
        if then:
            then()
        if force:
            self.kernel.stop_again()
        cell.wait()
        assert cell.ename == "Cancelled", cell.traceback
        notes = [line for line in cell.text.splitlines() if line.startswith("nbcancel: ")]
        return Outcome("\n".join(notes), cell.text)


class ScriptHost(Host):
    """Steps of a session on the main thread. With ``in_block``, a timeout block is cancelled."""

    def __init__(self, folder, monkeypatch, in_block):
        self.folder = folder
        self.in_block = in_block
        self.session = nbcancel.Session(grace=GRACE)
        self.module = types.ModuleType("a_script")
        monkeypatch.setitem(sys.modules, "a_script", self.module)
        monkeypatch.chdir(folder)
        self.run(PRELUDE)

    def close(self):
        self.session.close()

    def _execute(self, code):
        code = compile(textwrap.dedent(code), "<script>", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(eval(code, vars(self.module)))
        else:
            exec(code, vars(self.module))

    def run(self, code):
        self.session.run(self._execute, code)

    def stop(self, code, *marks, then=None, force=False):
        managers, failures = [], []

        def press():
            try:
                wait_until(lambda: self.marked(*marks), f"the marks {marks}", 30)
                managers[0].start_cancel()
                if then:
                    then()
            except BaseException as error:
                failures.append(error)
            if force or failures:
                managers[0].escalate(Level.FORCE)

        def work():
            with nbcancel.timeout(600) if self.in_block else contextlib.nullcontext():
                managers.append(nbcancel.context())
                self._execute(code)

        presser = threading.Thread(target=press, daemon=True)
        presser.start()
        with contextlib.suppress(nbcancel.StepCancelled):
            self.session.run(work)
        presser.join()
        assert not failures, failures
        return Outcome("\n".join(self.session.steps[-1].notes))
