"""After a recovery each of the user's files, pipes and sockets goes on or raises."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.recoveries import RESTARTS, ROLLBACKS, needs, recover, recovered
from tests.harness.stuck import roll_back
from tests.harness.waiting import wait_until

FILES = """
import csv, dbm.dumb, fcntl, gzip, logging, os, shelve, socket, sys, tempfile, numpy as np
open('input', 'w').write('one\\ntwo\\nthree\\n')
source = open('input', 'rb', buffering=0); source.readline()
lines = open('input'); next(lines)
open('accents', 'w', newline='').writelines(f'{n},é\\r\\n' for n in range(5000))
accents = open('accents'); [next(accents) for _ in range(1500)]
log = open('log', 'a'); log.write('before\\n')
out = open('out', 'w'); out_number = out.fileno(); out.write('before\\n')
table = open('table', 'w', newline=''); rows = csv.writer(table, delimiter=';'); rows.writerow('ab')
logging.basicConfig(filename='logging', filemode='w', format='%(message)s')
logging.error('before')
mapped = np.memmap('map', 'u1', 'w+', shape=3)
scratch = tempfile.TemporaryFile(); scratch.write(b'before ')
ours, theirs = socket.socketpair(); theirs.settimeout(60)
os.mkfifo('fifo'); fifo = open('fifo', 'r+b', 0); fifo.write(b'waiting')
bare = os.open('bare', os.O_CREAT | os.O_WRONLY); fcntl.flock(bare, fcntl.LOCK_EX)
server = socket.create_server(('127.0.0.1', 0))
client = socket.create_connection(server.getsockname())
served, _ = server.accept(); served.send(b'waiting')
shelf = shelve.Shelf(dbm.dumb.open('shelf')); shelf['before'] = 1; shelf.sync()
zipped = gzip.open('log.gz', 'at'); zipped.write('before ')
flocked = open('flocked', 'w'); fcntl.flock(flocked, fcntl.LOCK_EX)
ranged = open('ranged', 'w'); fcntl.lockf(ranged, fcntl.LOCK_EX, 5);
"""
DURING = """
source.read(); log.write('during\\n'); out.write('during\\n'); logging.error('during')
mapped[0] = 1; scratch.write(b'during'); ours.send(b'during'); client.recv(4)
shelf['during'] = 2; shelf.close(); zipped.write('during')
"""
IS_LOCKED = """import fcntl
try: fcntl.{}(open({!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError: print('locked')"""


class TestFilesThatTheCellLeftAlone:
    @pytest.fixture(scope="class", params=ROLLBACKS + RESTARTS)
    @classmethod
    def after(cls, request, tmp_path_factory):
        with recovered(tmp_path_factory, request.param, FILES) as after:
            yield after

    @pytest.fixture
    def kernel(self, after):
        return after.kernel

    def test_nothing_is_lost(self, after):
        assert [w for w in ("Not kept", "trouble") if w in after.warning + after.report] == []

    def test_readers_are_where_they_were(self, kernel):
        assert kernel.value("source.readline(), list(lines)") == (b"two\n", ["two\n", "three\n"])

    @pytest.mark.parametrize("name", ["log", "out"])
    def test_a_writer_goes_on_and_its_buffer_is_written_once(self, kernel, name):
        kernel.run(f"{name}.write('after\\n'); {name}.close()")
        assert (kernel.folder / name).read_text() == "before\nafter\n"

    def test_a_text_reader_that_has_read_ahead_is_where_it_was(self, kernel):
        assert kernel.value("list(accents)") == [f"{n},é\n" for n in range(1500, 5000)]

    def test_a_named_pipe_goes_on(self, kernel):
        assert kernel.value("fifo.read(9)") == b"waiting"

    def test_a_bare_descriptor_goes_on_with_its_lock(self, after):
        assert after.kernel.value("os.write(bare, b'7')") == 1
        assert after.outside(IS_LOCKED.format("flock", "bare")) == "locked"

    def test_a_csv_writer_goes_on(self, kernel):
        kernel.run("rows.writerow('cd'); table.close()")
        assert (kernel.folder / "table").read_bytes() == b"a;b\r\nc;d\r\n"

    def test_a_file_without_a_name_goes_on(self, kernel):
        kernel.run("scratch.write(b'after'); scratch.seek(0)")
        assert kernel.value("scratch.read()") == b"before after"

    def test_a_compressor_goes_on(self, after):
        after.kernel.run("zipped.write('after'); zipped.close()")
        assert (
            after.outside("import gzip; print(gzip.open('log.gz', 'rt').read())") == "before after"
        )

    def test_a_shelf_goes_on(self, after):
        after.kernel.run("shelf['after'] = 2; shelf.close()")
        assert after.outside("import shelve; print(*shelve.open('shelf'))") == "before after"

    def test_connections_go_on(self, kernel):
        kernel.run("ours.send(b'local')")
        assert kernel.value("theirs.recv(9), client.recv(9)") == (b"local", b"waiting")

    def test_a_server_accepts(self, kernel):
        kernel.run("with socket.create_connection(server.getsockname()): server.accept()")

    @pytest.mark.parametrize(("call", "name"), [("flock", "flocked"), ("lockf", "ranged")])
    def test_a_lock_is_held_until_its_file_is_closed(self, after, call, name):
        assert after.outside(IS_LOCKED.format(call, name)) == "locked"
        after.kernel.run(f"{name}.close()")
        assert after.outside(IS_LOCKED.format(call, name)) == ""


class TestFilesThatTheCellUsed:
    @pytest.fixture(scope="class")
    @classmethod
    def after(cls, tmp_path_factory):
        with recovered(tmp_path_factory, "force", FILES, DURING) as after:
            yield after

    @pytest.fixture
    def kernel(self, after):
        return after.kernel

    def test_the_report_names_those_that_cannot_go_on(self, after):
        names = "source log out mapped scratch ours client served shelf zipped flocked table"
        named = [name for name in names.split() if after.says_of(name)]
        assert named == ["out", "scratch", "ours", "client", "shelf", "zipped"]

    def test_the_report_says_what_to_do(self, after):
        assert after.says_of("client") == "(a network connection). Connect again to use it."

    def test_the_warning_had_the_same_words(self, after):
        assert [after.warned_of(name) for name in ("client", "shelf")] == [
            after.says_of(name) for name in ("client", "shelf")
        ]

    def test_a_reader_is_where_it_was_before_the_cell(self, kernel):
        assert kernel.value("source.readline()") == b"two\n"

    def test_a_file_that_is_appended_to_goes_on(self, kernel):
        kernel.run("log.write('after\\n'); log.close()")
        assert (kernel.folder / "log").read_text() == "before\nduring\nafter\n"

    def test_a_logging_handler_goes_on_whatever_its_mode(self, kernel):
        kernel.run("logging.error('after')")
        assert (kernel.folder / "logging").read_text() == "before\nduring\nafter\n"

    def test_a_memory_map_goes_on(self, kernel):
        kernel.run("mapped[1] = 2; mapped.flush()")
        assert (kernel.folder / "map").read_bytes() == b"\1\2\0"

    def test_no_number_of_a_closed_one_is_given_to_another_file(self, kernel):
        kernel.run("later = [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]")
        assert not kernel.value("out_number in later")

    def test_any_other_writer_raises_and_keeps_what_the_cell_wrote(self, kernel):
        assert kernel.attempt("out.write('stale')").ename == "ValueError"
        assert (kernel.folder / "out").read_text() == "before\nduring\n"

    @pytest.mark.parametrize("use", ["ours.send(b'stale')", "client.recv(9)"])
    def test_a_socket_raises(self, kernel, use):
        assert kernel.attempt(use).ename == "OSError"

    def test_a_shelf_raises_and_does_not_write_its_old_index(self, kernel):
        assert kernel.attempt("shelf['stale'] = 3").status == "error"
        kernel.run("del shelf")
        assert kernel.value("sorted(dbm.dumb.open('shelf'))") == [b"before", b"during"]

    def test_a_compressor_raises_and_its_file_stays_readable(self, kernel):
        assert kernel.attempt("zipped.write('stale'); zipped.flush()").status == "error"
        kernel.run("del zipped")
        assert kernel.value("gzip.open('log.gz').read()") == b"before during"


@pytest.mark.parametrize("way", ["crash", "move"])
def test_a_file_that_the_cell_overwrote_in_place_is_not_written_again(kernel, way):
    kernel.run("out = open('out', 'w+b'); out.write(b'old'); out.seek(0); out.write(b'sta')")
    after = recover(kernel, way, "out.seek(0); out.write(b'new'); out.flush()")
    assert "pen it again" in after.says_of("out")
    assert kernel.attempt("out.write(b'stale'); out.flush()").status == "error"
    kernel.manager.shutdown_kernel()
    assert (kernel.folder / "out").read_bytes() == b"new"


def test_a_shelf_that_the_cell_changed_does_not_come_through_a_restart(kernel):
    kernel.run("import dbm.dumb, shelve; shelf = shelve.Shelf(dbm.dumb.open('shelf'))")
    assert "open it again" in recover(kernel, "move", "shelf['during'] = 1").says_of("shelf")
    assert kernel.value("list(dbm.dumb.open('shelf'))") == [b"during"]


@pytest.mark.parametrize("way", ROLLBACKS)
def test_a_process_that_waits_for_a_lock_gets_it_only_in_a_crash(kernel, way):
    kernel.run("import fcntl; held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)")
    waits = "import fcntl; fcntl.flock(file := open('lock'), fcntl.LOCK_EX); input()"
    command = [sys.executable, "-c", waits]
    with subprocess.Popen(command, cwd=kernel.folder, stdin=subprocess.PIPE) as waiter:
        try:
            wait_until(
                lambda: (
                    f"-> FLOCK  ADVISORY  WRITE {waiter.pid} " in Path("/proc/locks").read_text()
                )
            )
            said = recover(kernel, way).says_of("held")
            is_closed = kernel.value("held.closed")
        finally:
            waiter.kill()
    assert ("another process has taken" in said, is_closed) == (way == "crash",) * 2


SHARED_WITH_CHILDREN = """
import fcntl, multiprocessing, socket, subprocess, time
held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)
server = socket.create_server(('127.0.0.1', 0))
multiprocessing.get_context('fork').Process(target=time.sleep, args=[600], daemon=True).start()
output = open('output', 'w'); log = open('log', 'a'); log.write('buffered ');
job = subprocess.Popen('cat', stdin=subprocess.PIPE, stdout=output)
"""


def test_what_is_shared_with_another_process_goes_on_after_a_crash(kernel):
    kernel.run(SHARED_WITH_CHILDREN)
    after = recover(kernel, "crash", "subprocess.run('printf other >> log', shell=True)")
    assert "Not kept" not in after.report
    kernel.run("job.communicate(b'child '); output.write('kernel'); output.close(); log.close()")
    kernel.run("with socket.create_connection(server.getsockname()): server.accept()")
    assert (kernel.folder / "output").read_text() == "child kernel"
    assert (kernel.folder / "log").read_text() == "otherbuffered "
    assert not kernel.value("held.closed")


@needs("filelock")
@pytest.mark.parametrize("way", ["crash", "deep"])
def test_filelock_keeps_its_locks(kernel, way):
    kernel.run(
        "import filelock; locks = filelock.FileLock('hard'), filelock.SoftFileLock('soft')\n"
        "idle = filelock.FileLock('idle')\nfor lock in locks * 2: lock.acquire()"
    )
    after = recover(kernel, way)
    assert (after.says_of("locks"), after.outside(IS_LOCKED.format("flock", "hard"))) == (
        "",
        "locked",
    )
    assert kernel.value("[lock.lock_counter for lock in (*locks, idle)]") == [2, 2, 0]
    kernel.run("for lock in locks * 2: lock.release()\nwith idle: pass")
    assert after.outside(IS_LOCKED.format("flock", "hard")) == ""
    assert not (kernel.folder / "soft").exists()


def test_a_replacement_of_stdout_that_writes_to_a_file_is_taken_back(kernel):
    kernel.run(
        """import sys
class Tee:
    def __init__(self, *files): self.files = files
    def write(self, text): return [file.write(text) for file in self.files][0]
    def flush(self): [file.flush() for file in self.files]
sys.stdout = Tee(sys.stdout, open('tee', 'w'))"""
    )
    assert "replacement of sys.stdout" in roll_back(kernel, "print('during', flush=True)").stderr
    assert kernel.run("print('seen')").stdout == "seen\n"


def test_a_file_of_proc_that_a_monitor_had_open_is_not_reported(kernel):
    kernel.run(
        """import threading
is_open = threading.Event()
def monitor():
    with open('/proc/self/stat', 'rb'):
        is_open.set()
        threading.Event().wait()
threading.Thread(target=monitor, name='monitor', daemon=True).start()
is_open.wait();"""
    )
    report = roll_back(kernel).stderr
    assert "monitor" in report
    assert "/proc" not in report
