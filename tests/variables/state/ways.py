"""The ways in which a notebook changes its process."""

from tests.harness.stuck import FREES_THE_GIL

START_POLARS = "__import__('polars').DataFrame({'a': [2, 1]}).lazy().sort('a').collect();"


def force(kernel, stuck):
    cell = kernel.start_stuck(stuck, stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    assert "Python was restarted" in cell.wait().stdout
    return cell


def restart_from_the_snapshot(kernel):
    kernel.run(START_POLARS)
    return force(kernel, "sum(range(10**12))")


def restart_from_a_thread(kernel):
    kernel.run("%config NbCancel.snapshot = 'off'")
    return force(kernel, FREES_THE_GIL)


def deep_reset(kernel):
    return kernel.run("%reset_devices --deep --yes")


RESTARTS = {
    "snapshot": restart_from_the_snapshot,
    "thread": restart_from_a_thread,
    "deep": deep_reset,
}
WAYS = [*RESTARTS, "to a step", "from a step"]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def outcome(kernel, expression, prefix=""):
    cell = kernel.attempt(f"{prefix}print('=', repr(({expression})))")
    return (
        cell.stdout.rpartition("= ")[2] if cell.status == "ok" else f"{cell.ename}: {cell.evalue}"
    )


def outcomes(kernel, cases, way):
    """Run each case's first part, go that way, and give the outcome of each second part."""
    for setup, _ in cases.values():
        kernel.run("%%step\n" * (way == "from a step") + setup)
    if way in RESTARTS:
        RESTARTS[way](kernel)
    prefix = "%%step\n" * (way == "to a step")
    return {name: outcome(kernel, after, prefix) for name, (_, after) in cases.items()}
