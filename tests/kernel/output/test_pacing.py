"""Output that comes faster than a front end can take it."""

import time

import pytest

from nbcancel.kernel.output import pacing
from tests.harness.shared import shared_kernel
from tests.stress import vitals

LOOPS = {
    "Python": "while True:\n    print('x' * 100_000)",
    "C": "import ctypes\nlibc = ctypes.CDLL(None)\nwhile True:\n    libc.puts(b'x' * 100_000)",
}
SLOWED = "printing is slowed"


def printed(cell):
    return sum(len(out["text"]) for out in cell.outputs("stream"))


@pytest.mark.parametrize("source", LOOPS)
def test_endless_output_is_paced_and_can_be_stopped(source, start_kernel):
    kernel = start_kernel(6 if source == "C" else 7)
    kernel.run("%%step\npass")
    for magic, burst, rate in [
        ("", pacing.BURST, pacing.PER_SECOND),
        ("%%step\n", 8 << 20, 2 << 20),
        ("%%step --background\n", 8 << 20, 2 << 20),
    ]:
        before, began = vitals.measure(kernel).resident_mib, time.monotonic()
        cell = waiting = kernel.start(magic + LOOPS[source], stop_on_error=False)
        if "background" in magic:
            waiting = kernel.start("%wait", stop_on_error=False)
        kernel.wait_until(lambda: printed(cell) > burst and waiting.outputs("execute_input"))  # noqa: B023
        if not magic:
            cell.wait_for(SLOWED)
        time.sleep(0.3)  # a front end that reads nothing, for long enough to print 100 MB
        kernel.stop()
        assert waiting.wait().ename == "Cancelled"
        # These hold however slow the machine is.
        allowed = burst + rate * (time.monotonic() - began) + 4 * vitals.MIB
        assert printed(cell) < allowed
        assert vitals.measure(kernel).resident_mib < before + 64
        cell.messages.clear()
        cell.all_messages.clear()
        kernel.run("%reset_devices")


class TestACellThatIsSlowed:
    @pytest.fixture(scope="class")
    @classmethod
    def cell(cls, tmp_path_factory):
        with shared_kernel(tmp_path_factory) as kernel:
            # No fixed amount would do: on a busy machine, the allowance grows as it prints.
            cell = kernel.start(
                "import os; n = 0\nwhile not os.path.exists('enough'): print(f'{(n := n + 1):999}')"
            )
            kernel.wait_until(lambda: SLOWED in cell.stderr, "it to be slowed")
            (kernel.folder / "enough").touch()
            assert cell.wait().status == "ok"
            kernel.run(
                "outputs = get_ipython().history_manager.outputs\n"
                "text = ''.join(p for out in outputs[max(outputs)] for p in out.bundle['stream'])"
            )
            yield cell

    def test_it_loses_nothing(self, cell):
        assert list(map(int, cell.stdout.split())) == list(range(1, cell.kernel.value("n") + 1))

    def test_the_history_keeps_only_its_end(self, cell):
        n, size, first, last = cell.kernel.value("n, len(text), text[:200], text[-200:]")
        assert pacing.KEPT_IN_HISTORY // 2 < size < pacing.KEPT_IN_HISTORY * 1.1
        assert "the history keeps only" in first and last.endswith(f" {n}\n")

    def test_the_next_is_not_slowed(self, cell):
        assert cell.kernel.run("for n in range(5000):\n    print('x' * 999)").stderr == ""


def test_an_echo_of_the_users_goes_on_and_is_put_back(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run("import io, sys\nsys.stdout.echo = mine = io.StringIO()")
    for code in ("%load_ext nbcancel", "print('seen')", "%unload_ext nbcancel"):
        kernel.run(code)
    assert kernel.value("mine.getvalue(), sys.stdout.echo is mine") == ("seen\n", True)
