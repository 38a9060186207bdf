"""Stop, force and snapshots, beside a stock kernel.

python -m tests.benchmarks.stopping [PART ...]
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import nbcancel
from tests.harness.kernel import Kernel
from tests.harness.stuck import HOLDS_THE_GIL

TWO_GB = "import numpy as np; big = [np.ones(125_000_000) for _ in range(2)]"
ANALYSIS = [
    "import numpy as np, pandas as pd; rng = np.random.default_rng(0)",
    "from sklearn import cluster, ensemble, linear_model, model_selection, preprocessing",
    "df = pd.DataFrame(rng.normal(size=(1_000_000, 20))).add_prefix('x')",
    "df['group'] = rng.integers(0, 1000, len(df)); df['y'] = df.x0 + df.x1 * df.x2 > 0",
    "df.head()",
    "df.describe()",
    "means = df.groupby('group').mean()",
    "df = df.merge(means[['x0']].add_suffix('_mean'), left_on='group', right_index=True)",
    "df = df.sort_values('x3'); df.shape",
    "X = preprocessing.StandardScaler().fit_transform(df.drop(columns='y')); y = df.y.to_numpy()",
    "X_train, X_test, y_train, y_test = model_selection.train_test_split(X, y, random_state=0)",
    "linear = linear_model.LogisticRegression().fit(X_train, y_train)",
    "linear.score(X_test, y_test)",
    "trees = ensemble.HistGradientBoostingClassifier(max_iter=30).fit(X_train, y_train)",
    "trees.score(X_test, y_test)",
    "cluster.KMeans(5, n_init=1, max_iter=20, random_state=0).fit(X_test).inertia_",
]


@contextlib.contextmanager
def kernel_of(kind):
    with tempfile.TemporaryDirectory() as folder, Kernel(folder, load=kind != "stock") as kernel:
        if kind == "no snapshot":
            kernel.run("%config NbCancel.snapshot = 'off'")
        yield kernel


def report(what, seconds):
    low, middle, high = (1000 * f(seconds) for f in (min, statistics.median, max))
    print(f"{what:58} {middle:9.2f} ms   ({low:.2f} to {high:.2f}, n={len(seconds)})", flush=True)
    return middle


def time_cell(kernel, code):
    began = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - began


def time_stop(kernel, code, presses):
    cell = kernel.start_stuck(code, stop_on_error=False)
    kernel.stop()
    if presses == 2:
        kernel.stop_again()
    began = time.perf_counter()
    kernel.wait_until(lambda: cell.replies)
    seconds = time.perf_counter() - began
    assert cell.wait().ename in ("Cancelled", "KeyboardInterrupt")
    return seconds


def library():
    with tempfile.TemporaryDirectory() as cache:  # with bytecode, as pip installs it
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for statement in ("import nbcancel", "from nbcancel import Session"):
            script = f"import time; t = time.time(); {statement}; print(time.time() - t)"
            command = [sys.executable, "-c", script]
            seconds = [float(subprocess.check_output(command, env=env)) for _ in range(16)]
            report(statement, seconds[1:])
    with nbcancel.Session() as session:
        runs = session.run(lambda: timeit.repeat(nbcancel.checkpoint, number=10**6))
    print(f"{'checkpoint() in a step':58} {statistics.median(runs) * 1000:9.0f} ns")


def stop():
    with kernel_of("stock") as stock, kernel_of("auto") as ours:
        pairs = [[time_stop(k, "while True: pass", 1) for k in (stock, ours)] for _ in range(15)]
        for name, seconds in zip(("stock", "nbcancel"), zip(*pairs, strict=True), strict=True):
            report(f"Stop to reply, Python loop: {name}", seconds)
        forces = [time_stop(ours, f"%%step\n{HOLDS_THE_GIL}", 2) for _ in range(9)]
        report("force to reply, worker stuck in C", forces)


def cells():
    kinds = ("stock", "no snapshot", "auto")
    with contextlib.ExitStack() as stack:
        kernels = [stack.enter_context(kernel_of(kind)) for kind in kinds]
        for state, setup in (("fresh", "pass"), ("2 GB of arrays", TWO_GB)):
            for kernel in kernels:
                kernel.run(setup)
            rounds = []
            for _ in range(100):
                rounds.append([])
                for kernel in kernels:
                    time.sleep(0.02)  # for the last cell's history and snapshot to be dealt with
                    rounds[-1].append(time_cell(kernel, "pass"))
            for kind, seconds in zip(kinds, zip(*rounds, strict=True), strict=True):
                report(f"empty cell, {state}: {kind}", seconds)
        for kind, kernel in zip(kinds, kernels, strict=True):
            seconds = [time_cell(kernel, "big[0] += 1") for _ in range(5)]
            report(f"overwrite 1 GB in place: {kind}", seconds)
        for kind, kernel in zip(kinds, kernels, strict=True):
            kernel.run("del big; big = [bytes([n % 256]) * 400 for n in range(2_300_000)]")
            seconds = [time.sleep(0.1) or time_cell(kernel, "pass") for _ in range(15)]
            report(f"empty cell, 1 GB of small objects: {kind}", seconds)


def notebook():
    """The two take turns at each cell, as whole runs vary by a fifth. Medians are added up."""
    times = {kind: [[] for _ in ANALYSIS] for kind in ("stock", "auto")}
    for turn in range(11):
        with kernel_of("stock") as stock, kernel_of("auto") as ours:
            for index, code in enumerate(ANALYSIS):
                pairs = [("stock", stock), ("auto", ours)]
                for kind, kernel in pairs if (turn + index) % 2 else pairs[::-1]:
                    time.sleep(0.15)  # for the other's snapshot to be freed, and its BLAS to rest
                    times[kind][index].append(time_cell(kernel, code))
    stock, ours = (sum(map(statistics.median, each)) for each in times.values())
    print(
        f"pandas and scikit-learn notebook: {ours:.2f} s, stock {stock:.2f} s, {ours / stock:.3f}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (library, stop, cells, notebook)}
    for name in sys.argv[1:] or parts:
        parts[name]()
