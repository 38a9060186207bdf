"""The panel: ``python -m tests.benchmarks.panel``."""

import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

from tests.benchmarks.stopping import report
from tests.harness.browser import open_notebook
from tests.harness.kernel import Kernel

SPIN = "while True: pass"
CROWD = (
    "import nbcancel, time; session = nbcancel.get_session()\n"
    "steps = [session.submit(time.sleep, 0.5, device='cpu') for _ in range(1000)]"
)
# Timed in the page, from the press until the front end has the cell's reply.
PRESS = """button => new Promise(resolve => {
    const future = window.jupyterapp.shell.currentWidget.content.activeCell.outputArea.future;
    const began = performance.now();
    future.done.then(() => resolve((performance.now() - began) / 1000));
    button.focus(); button.click();
})"""


def press_to_end(book, index, button):
    book.start(index)
    expect(book.output(index)).to_contain_text(SPIN)
    seconds = button().evaluate(PRESS)
    book.wait(index)
    return seconds


def clicks(front_end, ipykernel):
    cells = ["%load_ext nbcancel", "%steps", SPIN, f"%%step\n{SPIN}", CROWD]
    with (
        tempfile.TemporaryDirectory() as folder,
        open_notebook(Path(folder), cells, ipykernel, front_end) as book,
    ):

        def measure(what, index):
            def cancel():
                return book.output(index).get_by_role("button", name="Cancel", exact=True)

            seconds = [press_to_end(book, index, cancel) for _ in range(9)]
            report(f"{front_end}, ipykernel {ipykernel}: {what}", seconds)

        book.run(0)
        book.run(1)
        measure("Cancel, plain cell", 2)
        measure("Cancel, %%step", 3)
        book.run(4)
        measure("Cancel beside 1,000 steps", 2)


def traffic():
    with tempfile.TemporaryDirectory() as folder, Kernel(folder) as kernel:

        def watch(what):
            kernel.listen_for(2)
            kernel.widget_messages.clear()
            began, cpu = time.monotonic(), kernel.cpu_seconds()
            kernel.listen_for(10)
            cpu = kernel.cpu_seconds() - cpu
            seconds = time.monotonic() - began
            rate = len(kernel.widget_messages) / seconds
            print(f"{what:40} {rate:4.1f} messages a second, {cpu / seconds:.1%} of a core")

        kernel.start("import time; time.sleep(14)")
        watch("the line under a sleeping cell")
        kernel.run("%steps")
        watch("idle %steps")
        kernel.start("time.sleep(14)")
        watch("both, with a sleeping cell")
        kernel.run(CROWD)
        watch("%steps with 1,000 steps")


if __name__ == "__main__":
    traffic()
    clicks("lab", 7)
    clicks("notebook", 6)
