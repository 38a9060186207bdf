"""The long stress run: ``python -m tests.stress [--seed N] [--actions N] [--ipykernel 6|7]``."""

import argparse
import tempfile
import time

from tests.harness.cgroups import launcher_in, memory_cgroup
from tests.harness.kernel import Kernel
from tests.stress.storm import MEMORY_LIMIT, Storm
from tests.stress.workloads import WORKLOADS

_BETWEEN_REPORTS = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--actions", type=int, default=2000, help="shared among the kernels")
    parser.add_argument("--ipykernel", type=int, nargs="+", choices=[6, 7], default=[6, 7])
    parser.add_argument("--only", default="", help="the workloads that have this in their name")
    options = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if options.only in workload.name]
    if not workloads:
        parser.error(f"no workload has {options.only!r} in its name")
    for version in options.ipykernel:
        with (
            tempfile.TemporaryDirectory() as folder,
            memory_cgroup(MEMORY_LIMIT) as group,
            Kernel(folder, version, launcher=launcher_in(group)) as kernel,
        ):
            storm = Storm(kernel, f"{options.seed}/{version}", workloads)
            print(f"ipykernel {version}, seed {options.seed}", flush=True)
            _run(storm, options.actions // len(options.ipykernel))
    print("All checks held.")


def _run(storm, actions):
    began, before = time.monotonic(), storm.warm_up()
    print(f"{0:6} {before}", flush=True)
    while (done := storm.tally["actions"]) < actions:
        # A move to a fresh interpreter would hide any leak, so those come only at the end.
        moves = done >= (first_move := actions - actions // 10)
        storm.run(min(_BETWEEN_REPORTS, (actions if moves else first_move) - done), moves=moves)
        print(f"{storm.tally['actions']:6} {storm.check_vitals(before)}", flush=True)
    storm.check_replies()
    counts = ", ".join(f"{name}: {count}" for name, count in sorted(storm.tally.items()))
    print(
        f"{len(storm.cells)} cells, one reply each, in {time.monotonic() - began:.0f} s. {counts}"
    )


if __name__ == "__main__":
    main()
