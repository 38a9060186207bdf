"""The tests of a restart with no supervisor, which Windows shares with the path that macOS takes.

A class that derives from ``Restarts`` needs the fixture ``shared``, a kernel for all of its tests.
"""

import zipfile

import pytest

from tests.harness.stuck import FREES_THE_GIL, report_of

IS_FRESH = "get_ipython().history_manager.session_number != interpreter"
SET_UP = """
import os, subprocess, sys, zipfile, numpy as np
from multiprocessing import shared_memory
big = np.arange(1_000_000); view = big[::2]
numbers = (n for n in range(3))
np.random.seed(1); np.set_printoptions(precision=2)
log = open('log.txt', 'w'); log.write('before ')
shared_log = open('shared.txt', 'a'); shared_log.write('1'); shared_log.flush()
descriptor = os.open('bare.txt', os.O_WRONLY | os.O_CREAT)
segment = shared_memory.SharedMemory(create=True, size=8); segment.buf[0] = 42
archive = zipfile.ZipFile('out.zip', 'w'); archive.writestr('first', '1')
child = subprocess.Popen(
    [sys.executable, '-c', 'print("a\\\\nb", flush=True); exit(int(input()))'],
    stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
child.stdout.readline()
interpreter = get_ipython().history_manager.session_number
globals().update({f'like_a_descriptor_{n}': n for n in range(200)})
"""


class Restarts:
    @pytest.fixture(scope="class")
    @classmethod
    def forced(cls, shared):
        """The forced cell, and two that were queued behind it."""
        shared.run(SET_UP)
        cell = shared.start_stuck(f"half_way = 1\n{FREES_THE_GIL}", stop_on_error=False)
        queued = [shared.start(f"print('queued', {n}, big[{n}])") for n in (1, 2)]
        shared.stop()
        cell.wait_for_advice("Forcing it now")
        shared.stop_again()
        return cell.wait(), [each.wait() for each in queued]

    def test_a_force_moves_the_variables_to_a_fresh_interpreter(self, shared, forced):
        assert forced[0].ename == "Cancelled"
        assert "Python was restarted" in forced[0].stdout
        assert shared.value(IS_FRESH)
        assert shared.value("half_way, int(big[-1]), np.shares_memory(view, big)") == (
            1,
            999_999,
            True,
        )
        assert shared.value("np.get_printoptions()['precision'], np.random.randint(99)") == (2, 37)

    def test_what_it_loses_is_named_before_and_after(self, forced):
        after = report_of(forced[0])
        before = forced[0].all_advice
        assert "Not kept: numbers (" in before
        assert "Not kept: numbers (" in after

    def test_the_queued_cells_run_once_and_in_order(self, forced):
        cell, queued = forced
        assert [each.stdout for each in queued] == ["queued 1 1\n", "queued 2 2\n"]
        first = cell.replies[0]["execution_count"]
        assert [each.replies[0]["execution_count"] - first for each in queued] == [1, 2]

    def test_the_stuck_call_computes_no_more(self, shared, forced):
        shared.wait_until_at_rest()

    def test_open_files_go_on(self, shared, forced):
        shared.run(
            "log.write('after'); log.close(); archive.writestr('last', '2'); archive.close()"
        )
        assert (shared.folder / "log.txt").read_text() == "before after"
        with zipfile.ZipFile(shared.folder / "out.zip") as archive:
            assert archive.namelist() == ["first", "last"]
        shared.run("os.remove('log.txt')")  # which Windows refuses while any process has it open

    def test_a_file_still_appends(self, shared, forced):
        with open(path := shared.folder / "shared.txt", "a") as other:
            other.write("2")
        shared.run("shared_log.write('3'); shared_log.close()")
        assert path.read_text() == "123"

    def test_a_bare_descriptor_goes_on(self, shared, forced):
        shared.run("os.write(descriptor, b'results'); os.close(descriptor); del descriptor")
        assert (shared.folder / "bare.txt").read_text() == "results"

    def test_shared_memory_goes_on(self, shared, forced):
        assert shared.value("segment.buf[0]") == 42
        shared.run("segment.close(); segment.unlink(); del segment")

    def test_an_earlier_cells_child_goes_on(self, shared, forced):
        assert shared.value("child.stdout.readline()") == "b\n"
        assert shared.value("child.communicate('7')[0], child.returncode") == ("", 7)

    def test_stop_and_input_work_afterwards(self, shared, forced):
        cell = shared.start_stuck("while True: pass", stop_on_error=False)
        shared.stop()
        assert cell.wait().ename == "Cancelled"
        shared.answers.append("yes")
        assert shared.value("input()") == "yes"

    def test_a_deep_reset_asks_runs_the_rest_of_its_cell_and_loses_no_request(self, shared, forced):
        shared.run("import fractions; kept, lost = fractions.Fraction(1, 3), (n for n in ())")
        shared.run("interpreter, ran = get_ipython().history_manager.session_number, []")
        shared.answers.append("y")
        cell = shared.start(f"%reset_devices --deep\nprint(kept, {IS_FRESH})")
        cell.wait_for("would lose: lost (")
        sent = []
        while "Full reset done" not in cell.stdout and len(sent) < 200:
            sent.append(shared.start(f"ran.append({len(sent)})"))
            shared.listen_for(0.02)
        assert cell.wait().stdout.endswith("1/3 True\n")
        assert {each.wait().status for each in sent} == {"ok"}
        assert shared.value("ran") == list(range(len(sent)))
