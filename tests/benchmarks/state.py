"""What modules, settings and many objects cost: ``python -m tests.benchmarks.state``."""

import statistics
import tempfile

from tests.benchmarks.step_cells import median, seconds
from tests.harness.kernel import Kernel

LIBRARIES = "import numpy as np, pandas, matplotlib.pyplot, scipy.stats, sklearn.svm, torch, jax"
# Adds up the time spent in some functions, of the process that runs it.
TIMER = """
import importlib, time, nbcancel
nbcancel.spent = [0.0, 0]
def add_up(module, owner, *names):
    owner = getattr(importlib.import_module('nbcancel.variables.' + module), owner)
    for name in names:
        def timed(*args, real=getattr(owner, name), spent=nbcancel.spent, **kwargs):
            start, spent[1] = time.perf_counter(), spent[1] + 1
            try: return real(*args, **kwargs)
            finally:
                spent[1] -= 1
                spent[0] += (time.perf_counter() - start) * (not spent[1])
        setattr(owner, name, timed)
add_up('state.state_sender', 'StateSender', '__init__', 'needs_more', 'finish')
add_up('state.worker_state', 'WorkerState', 'begin', 'start_cell', 'changes')
add_up('settings.detection.tracking', 'Tracker', 'find_settings', 'start', '_on_run')
add_up('settings.store', 'Settings', 'read', 'write')
"""
SPENT = "__import__('nbcancel').spent[0]"


def settings_in_a_step(kernel, cell):
    def spent():
        return kernel.value(SPENT) + float(kernel.run(f"%%step\n{SPENT}").result)

    kernel.run(f"%%step\n{cell}")
    before, whole = spent(), median(kernel, f"%%step\n{cell}", 200)
    part = (spent() - before) / 200
    print(f"%%step {cell}: {whole * 1000:.1f} ms, of which settings {part * 1000:.2f} ms")


def settings_in_a_restart(kernel):
    """The fresh interpreter gets its timers from a start-up file, before it loads anything."""
    (kernel.folder / ".ipython/profile_default/startup/timer.py").write_text(
        f"exec({TIMER!r}, {{}})"
    )
    note = f"open('spent', 'w').write(str({SPENT} - before))"
    kernel.run(f"import nbcancel; before = {SPENT}\nnbcancel.on_reset(lambda: {note})")
    whole = seconds(kernel, "%reset_devices --deep --yes")
    part = float((kernel.folder / "spent").read_text()) + kernel.value(SPENT)
    print(f"deep reset: {whole:.2f} s, of which settings {part / whole:.1%} (target: under 10%)")


def all_variables(kernel):
    times = []
    for count in (10_000, 20_000):
        kernel.run(f"globals().update({{f'v{{n}}': [n] for n in range({count})}})")
        times.append(median(kernel, "%%step\nlen(globals())", 3))
    print(f"globals() with 10,000 and 20,000 variables: {times[0]:.2f} s and {times[1]:.2f} s")
    kernel.run("%reset -f")


def many_objects(kernel):
    kernel.run("import pickle; rows = [[i] for i in range(10**6)]")
    cells = ("len(pickle.loads(pickle.dumps(rows, 5)))", "%%step\nlen(rows)")
    pairs = [[seconds(kernel, cell) for cell in cells] for _ in range(5)]
    plain, step = map(statistics.median, zip(*pairs, strict=True))
    print(f"a million small lists: pickle {plain:.2f} s, read {step:.2f} s, {step / plain:.1f}x")
    print(f"  changed: {seconds(kernel, '%%step' + chr(10) + 'rows[0].append(1)'):.1f} s")
    kernel.run("del rows")


def main():
    with tempfile.TemporaryDirectory() as folder, Kernel(folder) as kernel:
        kernel.run("%config NbCancel.snapshot = 'off'")
        all_variables(kernel)
        many_objects(kernel)
        kernel.run(LIBRARIES)
        for prefix in ("", "%%step\n"):
            kernel.run(f"{prefix}exec({TIMER!r}, {{}})")
        for cell in ("pass", "np.pi;"):
            settings_in_a_step(kernel, cell)
        settings_in_a_restart(kernel)


if __name__ == "__main__":
    main()
