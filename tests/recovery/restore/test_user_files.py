"""After a rollback each of the user's files goes on or raises, and none is harmed on disk."""

import contextlib
import sqlite3

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import force, roll_back

FILES = """
import dbm.dumb, gzip, logging, shelve, socket, sys, numpy as np
source = open('input', 'rb', buffering=0); source.readline()
log = open('log', 'a'); log.write('before\\n')
out = open('out', 'w'); out.write('before\\n')
logging.basicConfig(filename='logging', filemode='w', format='%(message)s')
logging.error('before')
mapped = np.memmap('map', 'u1', 'w+', shape=3)
ours, theirs = socket.socketpair()
shelf = shelve.Shelf(dbm.dumb.open('shelf')); shelf['before'] = 1
zipped = gzip.open('log.gz', 'at'); zipped.write('before ');
"""
DURING = """
source.read(); log.write('during\\n'); out.write('during\\n'); logging.error('during')
mapped[0] = 1
shelf['during'] = 2; shelf.close(); zipped.write('during')
"""


class TestOpenFiles:
    @pytest.fixture(scope="class")
    @classmethod
    def forced(cls, tmp_path_factory):
        """A cell that used one of each kind, and was then forced."""
        with shared_kernel(tmp_path_factory) as kernel:
            (kernel.folder / "input").write_text("one\ntwo\n")
            kernel.run(FILES)
            yield force(kernel, DURING)

    @pytest.fixture
    def kernel(self, forced):
        return forced.kernel

    def test_the_report_names_those_that_cannot_go_on(self, forced):
        named = "the variables out, ours, theirs, shelf, zipped; the open files log.gz, out"
        assert named in forced.stderr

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

    def test_any_other_writer_raises_and_keeps_what_the_cell_wrote(self, kernel):
        assert kernel.attempt("out.write('stale')").ename == "ValueError"
        assert (kernel.folder / "out").read_text() == "before\nduring\n"

    def test_a_socket_raises(self, kernel):
        assert kernel.attempt("ours.send(b'stale')").ename == "OSError"

    def test_a_shelf_does_not_write_its_old_index(self, kernel):
        kernel.run("del shelf")
        assert kernel.value("sorted(dbm.dumb.open('shelf'))") == [b"before", b"during"]

    def test_a_compressor_raises_and_its_file_stays_readable(self, kernel):
        assert kernel.attempt("zipped.write('stale'); zipped.flush()").status == "error"
        kernel.run("del zipped")
        assert kernel.value("gzip.open('log.gz').read()") == b"before during"


def test_a_replacement_of_stdout_that_writes_to_a_file_is_taken_back(kernel):
    kernel.run(
        """import sys
class Tee:
    def __init__(self, *files): self.files = files
    def write(self, text): return [file.write(text) for file in self.files][0]
    def flush(self): [file.flush() for file in self.files]
sys.stdout = Tee(sys.stdout, open('tee', 'w'))"""
    )
    assert "replacement of sys.stdout" in roll_back(kernel).stderr
    assert kernel.run("print('seen')").stdout == "seen\n"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_on_disk(kernel, journal):
    kernel.run(
        f"import sqlite3; db = sqlite3.connect('db'); db.execute('pragma journal_mode={journal}')\n"
        "db.execute('create table t(n)'); db.execute('insert into t values (0)');"
    )
    cell = force(kernel, "db.executemany('insert into t values (?)', [[1]] * 1000); db.commit()")
    assert "the variables db" in cell.stderr
    assert kernel.attempt("db.commit()").ename == "ProgrammingError"
    count = "select count(*) from t"
    assert kernel.value(f"sqlite3.connect('db').execute({count!r}).fetchone()") == (1001,)
    kernel.close()
    with contextlib.closing(sqlite3.connect(kernel.folder / "db")) as db:
        assert db.execute(count).fetchone() == (1001,)


@pytest.mark.parametrize("checkpoint", ["", "; checkpoint"])
def test_duckdb_on_disk(kernel, checkpoint):
    duckdb = pytest.importorskip("duckdb")
    kernel.run(
        "import duckdb; db = duckdb.connect('db'); db.execute('create table t as select 0 n')\n"
        "cursors = [db.cursor()]; in_memory = duckdb.connect()"
    )
    cell = force(kernel, f"db.execute('insert into t select * from range(1000){checkpoint}')")
    assert "the variables db" in cell.stderr
    for stale in ("db", "cursors[0]"):
        assert kernel.attempt(f"{stale}.execute('insert into t values (1)')").status == "error"
    assert kernel.value("in_memory.execute('select 1').fetchone()") == (1,)
    count = "select count(*) from t"
    assert kernel.value(f"duckdb.connect('db').execute({count!r}).fetchone()") == (1001,)
    kernel.manager.shutdown_kernel()
    with duckdb.connect(str(kernel.folder / "db")) as db:
        assert db.execute(count).fetchone() == (1001,)


def test_hdf5(kernel):
    pytest.importorskip("h5py")
    kernel.run("import h5py; file = h5py.File('h5', 'w'); file['before'] = [1]")
    assert "the variables file" in force(kernel, "file['during'] = [2]").stderr
    assert kernel.attempt("file['stale'] = [3]").status == "error"
    kernel.run("del file")
    assert kernel.value("list(h5py.File('h5'))") == ["before", "during"]
