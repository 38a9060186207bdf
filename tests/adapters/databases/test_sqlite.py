import contextlib
import functools
import sqlite3
import threading

import pandas as pd
import pytest

import nbcancel
from nbcancel.cancel.delivery.interrupts import top_frames
from tests.adapters.ways import WAYS, Work, cancel, cancel_and_wait, in_background, on_this_thread
from tests.harness.waiting import wait_until

NUMBERS = "with recursive c(x) as (select 1 union all select x + 1 from c) "
ENDLESS = NUMBERS + "select count(*) from c"
STALLS_AFTER_TWO_ROWS = NUMBERS + "select x from c where x < 3"
UNTIL_TOLD = (
    "with recursive c(x) as (select 1 union all select x + 1 from c "
    "where x % 1000000 or not told()) select count(*) > 0 from c"
)


@pytest.fixture
def db():
    """Made before the session of any test that names it first."""
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.executescript("create table t(x); insert into t values (1), (2), (3)")
        yield db


def count(db):
    return db.execute("select count(*) from t").fetchone()[0]


@pytest.mark.parametrize("way", WAYS)
def test_a_query_stops_and_clean_up_code_can_use_the_connection(db, session, way):
    def save():
        db.execute(NUMBERS + "insert into t select max(x) from (select x from c limit 500000)")

    assert cancel(way, session, lambda: db.execute(ENDLESS).fetchall(), save) == ""
    assert count(db) == 4


def loop_over(rows):
    for _ in rows:
        pass


def in_generator(db):
    with contextlib.nullcontext():
        try:
            raise ValueError
        except ValueError:
            pass
        yield 1, db.cursor().execute(ENDLESS)


class Subclass(sqlite3.Connection):
    pass


SPELLINGS = {
    "no variable": lambda db: sqlite3.connect(":memory:").execute(ENDLESS),
    "subclass": lambda db: sqlite3.connect(":memory:", factory=Subclass).execute(ENDLESS),
    "in a container": lambda db: {"dbs": [db]}["dbs"][0].execute(ENDLESS),
    "star arguments": lambda db: db.execute(*[ENDLESS, ()]),
    "partial": lambda db: functools.partial(db.execute, ENDLESS)(),
    "script": lambda db: db.executescript(ENDLESS),
    "fetchall": lambda db: db.execute(STALLS_AFTER_TWO_ROWS).fetchall(),
    "loop": lambda db: loop_over(db.execute(STALLS_AFTER_TWO_ROWS)),
    "enumerate": lambda db: loop_over(enumerate(db.execute(STALLS_AFTER_TWO_ROWS))),
    "comprehension": lambda db: [row for row in db.execute(STALLS_AFTER_TWO_ROWS)],  # noqa: C416
    "list of map": lambda db: list(map(list, db.execute(STALLS_AFTER_TWO_ROWS))),
    "unpacking": lambda db: [0, *db.execute(STALLS_AFTER_TWO_ROWS)],
    "generator": lambda db: next(in_generator(db)),
    "pandas": lambda db: pd.read_sql(ENDLESS, db),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_does_not_matter_how_the_call_is_written(db, session, spelling):
    cancel(in_background, session, lambda: SPELLINGS[spelling](db))
    assert count(db) == 3


def test_a_call_that_python_has_specialized_stops(db, session):
    def many():
        for query in ["select 1"] * 200 + [ENDLESS]:
            db.execute(query)

    cancel(on_this_thread, session, many)


def test_a_timeout_stops_a_query_in_a_python_function(db, session):
    db.create_function("slow", 0, lambda: threading.Event().wait())
    work = Work(lambda: db.execute("select slow()"))
    with pytest.raises(nbcancel.DeadlineExceeded):
        session.run(work, timeout=0.2)
    work.check()


def test_an_interrupted_write_says_that_the_transaction_is_gone(db, session):
    db.execute("insert into t values (4)")
    notes = cancel(in_background, session, lambda: db.execute(f"insert into t {ENDLESS}"))
    assert "rolls back the open transaction" in notes
    assert count(db) == 3


def test_an_interrupted_read_keeps_the_transaction(db, session):
    db.execute("insert into t values (4)")
    assert cancel(in_background, session, lambda: db.execute(ENDLESS)) == ""
    assert db.in_transaction
    assert count(db) == 4


@pytest.mark.parametrize("query", [ENDLESS, STALLS_AFTER_TWO_ROWS])
def test_a_half_read_cursor_does_not_ruin_the_connection_or_look_exhausted(db, session, query):
    idle, half_read = db.cursor(), db.execute("select * from t")
    half_read.fetchone()
    notes = cancel(in_background, session, lambda: loop_over(db.execute(query)), lambda: count(db))
    assert "Closed 1 half-read SQLite cursor" in notes
    assert idle.execute("select 7").fetchone() == (7,)
    with pytest.raises(sqlite3.ProgrammingError, match="closed cursor"):
        half_read.fetchall()


def start_until_told(session, db, guard=contextlib.nullcontext):
    told = threading.Event()
    db.create_function("told", 0, told.is_set)

    def query():
        with guard():
            work.seen.append(db.execute(UNTIL_TOLD).fetchone())

    work = Work(query)
    step = session.submit(work)
    work.wait_until_stuck()
    return step, work, told


def test_another_steps_query_goes_on(db, session):
    step, work, told = start_until_told(session, db)
    cancel(in_background, session, lambda: sqlite3.connect(":memory:").execute(ENDLESS))
    told.set()
    step.result()
    assert work.seen[0] == (1,)


def test_a_shielded_query_finishes(db, session):
    step, work, told = start_until_told(session, db, nbcancel.shield)
    step.cancel()
    wait_until(lambda: step.notes, "the note about the shield")
    told.set()
    cancel_and_wait(step)
    assert work.seen[0] == (1,)


def test_a_query_in_clean_up_code_ends_on_force(db, session):
    work = Work(lambda: db.execute(ENDLESS), lambda: db.execute(ENDLESS))
    step = session.submit(work)
    work.wait_until_stuck()
    step.cancel()
    wait_until(lambda: work.seen and step.notes, "the advice to force it")
    step.cancel(force=True)
    cancel_and_wait(step)
    # On a busy machine the step is reported as left behind just before its thread gets out.
    wait_until(lambda: work.thread_id not in top_frames(), "the query to stop")
    assert count(db) == 3


def test_uncancelled_code_sees_the_usual_types_and_errors(db, session):
    assert type(sqlite3.connect(":memory:")) is sqlite3.Connection
    work = Work(lambda: db.execute(ENDLESS))
    step = session.submit(work)
    work.wait_until_stuck()
    db.interrupt()
    assert type(step.exception()) is sqlite3.OperationalError
    assert step.exception().args == ("interrupted",)
    assert step.exception().sqlite_errorname == "SQLITE_INTERRUPT"


@pytest.mark.parametrize("through", ["execute", "pandas"])
def test_sqlalchemy_keeps_its_in_memory_database(session, through):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.begin() as connection:
        connection.exec_driver_sql("create table t as select 7")

    def query():
        if through == "pandas":
            return pd.read_sql(ENDLESS, engine)
        with engine.connect() as connection:
            return connection.exec_driver_sql(ENDLESS)

    cancel(on_this_thread, session, query)
    assert pd.read_sql("select * from t", engine).values.tolist() == [[7]]
    engine.dispose()
