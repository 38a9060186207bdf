"""A snapshot that is not needed goes unnoticed, and one that is needed harms nothing on disk."""

import contextlib
import sqlite3

import psutil
import pytest

from tests.harness.cgroups import memory_limit
from tests.harness.waiting import wait_until


def test_closing_things_has_its_usual_effect(kernel):
    kernel.run(
        "import fcntl, os, psutil, socket, subprocess\n"
        "cat = subprocess.Popen('cat', stdin=subprocess.PIPE, stdout=subprocess.PIPE)\n"
        "server = socket.create_server(('127.0.0.1', 0)); address = server.getsockname()\n"
        "locked = open('lock', 'w'); fcntl.flock(locked, fcntl.LOCK_EX)\n"
        "reading = open('lock'); buffered = open('out', 'w'); buffered.write('once');"
    )
    cell = kernel.run(
        "server.close(); socket.create_server(address).close()\n"
        "locked.close(); fcntl.flock(reading, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "cat.communicate(b'EOF arrived')[0], len(psutil.Process().children())"
    )
    assert cell.result == "(b'EOF arrived', 1)"  # that child is the snapshot
    kernel.run("buffered.close()")
    assert (kernel.folder / "out").read_text() == "once"


def test_a_background_thread_in_blas_hangs_nothing(kernel):
    kernel.run(
        "import threading, time, numpy as np\na = np.random.rand(300, 300); going = True\n"
        "def multiply():\n    while going: a @ a\n"
        "thread = threading.Thread(target=multiply); thread.start()"
    )
    assert [kernel.run(str(number)).result for number in range(30)] == list(map(str, range(30)))
    kernel.run("going = False; thread.join()")


def test_no_warning_is_printed_and_none_is_repeated(kernel):
    (kernel.folder / "library.py").write_text(
        "import warnings\ndef helper(): warnings.warn('once')"
    )
    kernel.run(
        "import os, warnings\n"
        "os.register_at_fork(before=lambda: warnings.warn('as JAX does', RuntimeWarning))\n"
        "from library import helper"
    )
    assert "once" in kernel.run("helper()").stderr
    assert kernel.run("helper()").text == ""


def test_a_snapshot_lives_only_as_long_as_its_cell_and_can_be_turned_off(kernel):
    count = "len(__import__('psutil').Process().children())"
    assert kernel.value(count) == 1
    wait_until(lambda: not psutil.Process(kernel.pid).children(), "the snapshot to go")
    kernel.run("%config NbCancel.snapshot = 'off'")
    assert kernel.value(count) == 0


def test_memory_that_runs_short_costs_the_snapshot_and_not_the_kernel(start_kernel):
    kernel = start_kernel(load=False)
    with memory_limit(kernel.pid, 1000 * 2**20), kernel:
        kernel.run("%load_ext nbcancel")
        kernel.run("import numpy as np, psutil; big = np.ones(600 * 2**17)")
        alive = "sum(child.status() != 'zombie' for child in psutil.Process().children())"
        cell = kernel.run(f"before = {alive}; big += 1\nbefore, {alive}")
        assert cell.result == "(1, 0)"
        kernel.run("more = np.ones(220 * 2**17)")
        assert kernel.value("len(psutil.Process().children()), float(big[-1])") == (0, 2)


def test_files_go_on_or_raise(kernel, force):
    (kernel.folder / "input").write_text("one\ntwo\n")
    kernel.run(
        "import logging, os, socket, numpy as np\n"
        "source = open('input', 'rb', buffering=0); source.readline()\n"
        "log = open('log', 'a'); log.write('before\\n')\n"
        "out = open('out', 'w'); out.write('before\\n')\n"
        "logging.basicConfig(filename='logging', filemode='w', format='%(message)s')\n"
        "logging.error('before')\n"
        "mapped = np.memmap('map', 'u1', 'w+', shape=3)\n"
        "ours, theirs = socket.socketpair()"
    )
    cell = force(
        kernel,
        "source.read(); log.write('during\\n'); out.write('during\\n'); logging.error('during')\n"
        "mapped[0] = 1",
    )
    assert "the variables out, ours, theirs; the open files out" in cell.stderr
    kernel.run("log.write('after\\n'); log.close(); logging.error('after')")
    kernel.run("mapped[1] = 2; mapped.flush()")
    assert kernel.value("source.readline()") == b"two\n"
    assert kernel.attempt("out.write('stale')").ename == "ValueError"
    assert kernel.attempt("ours.send(b'stale')").ename == "OSError"
    read = {name: (kernel.folder / name).read_bytes() for name in ("log", "logging", "out", "map")}
    assert read["log"] == read["logging"] == b"before\nduring\nafter\n"
    assert (read["out"], read["map"]) == (b"before\nduring\n", b"\1\2\0")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_on_disk(kernel, force, journal):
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
def test_duckdb_on_disk(kernel, force, checkpoint):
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


def test_hdf5(kernel, force):
    pytest.importorskip("h5py")
    kernel.run("import h5py; file = h5py.File('h5', 'w'); file['before'] = [1]")
    assert "the variables file" in force(kernel, "file['during'] = [2]").stderr
    assert kernel.attempt("file['stale'] = [3]").status == "error"
    kernel.run("del file")
    assert kernel.value("list(h5py.File('h5'))") == ["before", "during"]


def test_writers_that_remember_are_cut_off(kernel, force):
    kernel.run(
        "import dbm.dumb, gzip, shelve\n"
        "shelf = shelve.Shelf(dbm.dumb.open('shelf')); shelf['before'] = 1\n"
        "log = gzip.open('log.gz', 'at'); log.write('before ');"
    )
    cell = force(kernel, "shelf['during'] = 2; shelf.close(); log.write('during')")
    assert "the variables shelf, log" in cell.stderr
    assert kernel.attempt("log.write('stale'); log.flush()").status == "error"
    kernel.attempt("del shelf, log")
    assert kernel.value("sorted(dbm.dumb.open('shelf'))") == [b"before", b"during"]
    assert kernel.value("gzip.open('log.gz').read()") == b"before during"


def test_waiting_for_all_children_ends(kernel):
    cell = kernel.attempt("import os\nif not os.fork(): os._exit(0)\nwhile True: os.wait()")
    assert cell.ename == "ChildProcessError"
