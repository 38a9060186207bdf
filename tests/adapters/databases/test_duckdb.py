import contextlib
import sys
import threading

import pandas as pd
import pytest

import nbcancel
from tests.adapters.ways import WAYS, Work, cancel, cancel_and_wait, in_background, on_this_thread
from tests.harness.waiting import wait_until

duckdb = pytest.importorskip("duckdb")

ENDLESS = "select sum(a.range * b.range % 7) from range(10000000) a, range(10000000) b"


@pytest.fixture
def db():
    with duckdb.connect(config={"threads": 2}) as db:
        db.execute("create table t as select 7 as x")
        yield db


def is_intact(db):
    return db.execute("select * from t").fetchall() == [(7,)]


@pytest.mark.parametrize("way", WAYS)
def test_a_query_stops_and_clean_up_code_can_use_the_connection(db, session, way):
    def save():
        db.execute("create table saved as select sum(range) from range(10000000)")

    tracer = sys.gettrace()
    assert cancel(way, session, lambda: db.execute(ENDLESS).fetchall(), save) == ""
    assert db.table("saved").fetchall() == [(49999995000000,)]
    assert sys.gettrace() is tracer


SPELLINGS = {
    "relation": lambda db: db.sql(ENDLESS).df(),
    "no variable": lambda db: duckdb.connect().sql(ENDLESS).fetchall(),
    "cursor": lambda db: db.cursor().execute(ENDLESS).fetchall(),
    "statement": lambda db: db.sql(f"create table u as {ENDLESS}"),
    "module's sql": lambda db: duckdb.sql(ENDLESS).fetchall(),
    "module's execute": lambda db: duckdb.execute(ENDLESS).fetchall(),
    "pandas": lambda db: pd.read_sql(ENDLESS, db),
}


@pytest.mark.filterwarnings("ignore:pandas only supports")
@pytest.mark.parametrize("way", [on_this_thread, in_background])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_does_not_matter_how_the_call_is_written(db, session, way, spelling):
    cancel(way, session, lambda: SPELLINGS[spelling](db))
    assert is_intact(db)
    assert duckdb.sql("select 1").fetchall() == [(1,)]


def test_a_timeout_stops_a_query_in_a_python_function(db, session):
    db.execute("set threads = 1")  # DuckDB's own threads cannot be reached
    db.create_function("slow", lambda x: threading.Event().wait(), ["INTEGER"], "INTEGER")
    work = Work(lambda: db.execute("select slow(x) from t").fetchall())
    with pytest.raises(nbcancel.DeadlineExceeded):
        session.run(work, timeout=0.5)
    work.check()


@pytest.mark.parametrize("guard", [contextlib.nullcontext, nbcancel.shield])
def test_another_steps_query_and_a_shielded_one_go_on(db, session, guard):
    cursor = db.cursor()

    def query():
        with guard():
            cursor.execute(ENDLESS).fetchall()

    work = Work(query)
    other = session.submit(work)
    work.wait_until_stuck()
    if guard is nbcancel.shield:
        other.cancel()
        wait_until(lambda: other.notes, "the note about the shield")
    cancel(in_background, session, lambda: db.execute(ENDLESS).fetchall())
    assert not work.seen
    other.cancel(force=True)
    cancel_and_wait(other)


@pytest.mark.parametrize("way", [on_this_thread, in_background])
def test_an_aborted_transaction_is_rolled_back_and_the_user_is_told(db, session, way):
    db.execute("begin; insert into t values (8)")
    assert "rolled back" in cancel(way, session, lambda: db.execute(f"insert into t {ENDLESS}"))
    assert is_intact(db)


def test_data_frames_are_still_found_by_name(db, session):
    def query():
        frame = pd.DataFrame({"x": [1, 2]})  # noqa: F841
        return db.sql("select sum(x) from frame").fetchall()

    assert session.run(query) == [(3,)]
