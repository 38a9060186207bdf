import asyncio
import contextlib
import select

import pandas as pd
import pytest

import nbcancel
from tests.adapters.databases import postgres
from tests.adapters.ways import WAYS, Work, cancel, cancel_and_wait, in_background, on_this_thread
from tests.harness.waiting import wait_until

psycopg = pytest.importorskip("psycopg")
sqlalchemy = pytest.importorskip("sqlalchemy")
pytestmark = pytest.mark.skipif(not postgres.find_programs(), reason="needs PostgreSQL")

ENDLESS = "select pg_sleep(600)"
SAVING = "select 1 from pg_stat_activity where query like 'insert%' and state = 'active'"
BOTH_THREADS = pytest.mark.parametrize("way", [on_this_thread, in_background])


@pytest.fixture(scope="module")
def address():
    with postgres.running_server() as address:
        yield address


@pytest.fixture
def admin(address):
    with psycopg.connect(address, autocommit=True) as admin:
        admin.execute("drop table if exists t; create table t(x int)")
        yield admin


@pytest.fixture
def waiting(admin):
    """How many queries the server has that sleep or wait for an advisory lock."""
    query = "select count(*) from pg_stat_activity where wait_event in ('PgSleep', 'advisory')"
    return lambda: admin.execute(query).fetchone()[0]


@pytest.fixture
def db(address, admin):
    with psycopg.connect(address) as db:
        yield db


def rows(db):
    return [x for (x,) in db.execute("select x from t order by x")]


@pytest.mark.parametrize("way", WAYS)
def test_the_query_stops_on_the_server_and_clean_up_code_can_write(db, waiting, session, way):
    def save():
        db.execute("insert into t select 1 from pg_sleep(0.1)")

    assert cancel(way, session, lambda: db.execute(ENDLESS), save, waiting) == ""
    assert waiting() == 0
    assert rows(db) == [1]


def test_a_slow_cancel_request_does_not_reach_the_clean_up(db, admin, waiting, session):
    requests, send = [], db.cancel_safe

    def save():
        db.execute("insert into t select 1 from pg_sleep(0.5)")

    def send_late(**options):
        """The first goes when a second has been made, and that when the next query has begun."""
        requests.append(None)
        if len(requests) == 1:
            wait_until(lambda: len(requests) > 1)
        else:
            with contextlib.suppress(AssertionError):  # no query may begin before this is sent
                wait_until(lambda: admin.execute(SAVING).fetchall(), timeout=0.2)
        send(**options)

    db.cancel_safe = send_late
    assert cancel(in_background, session, lambda: db.execute(ENDLESS), save, waiting) == ""
    assert rows(db) == [1]


def copy_out(db):
    with db.cursor().copy(f"copy ({ENDLESS}) to stdout") as copy:
        list(copy)


def from_server_cursor(db):
    with db.cursor("named") as cursor:
        cursor.execute(ENDLESS).fetchall()


def in_transaction_block(db):
    with db.transaction():
        db.execute("insert into t values (1)")
        db.execute(ENDLESS)


SPELLINGS = {
    "stream": lambda db: list(db.cursor().stream(ENDLESS)),
    "executemany": lambda db: db.cursor().executemany("select pg_sleep(%s)", [[600], [600]]),
    "copy": copy_out,
    "server cursor": from_server_cursor,
    "transaction block": in_transaction_block,
    "pandas": lambda db: pd.read_sql(ENDLESS, db),
}


@pytest.mark.filterwarnings("ignore:pandas only supports")
@BOTH_THREADS
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_does_not_matter_how_the_call_is_written(db, waiting, session, way, spelling):
    cancel(way, session, lambda: SPELLINGS[spelling](db), is_stuck=waiting)
    assert waiting() == 0
    assert rows(db) == []


def test_a_cancel_just_as_a_copy_begins_leaves_the_connection_usable(db, session):
    def begin_to_copy():
        db.pgconn.send_query(b"copy (select generate_series(1, 1000)) to stdout")
        select.select([db.pgconn.socket], [], [])
        nbcancel.context().start_cancel()
        nbcancel.checkpoint()
        yield

    with pytest.raises(nbcancel.StepCancelled):
        session.run(lambda: db.wait(begin_to_copy()))
    assert rows(db) == []


@BOTH_THREADS
def test_an_aborted_transaction_is_rolled_back_and_the_user_is_told(db, waiting, session, way):
    db.execute("insert into t values (1)")
    assert "rolled back" in cancel(way, session, lambda: db.execute(ENDLESS), is_stuck=waiting)
    assert rows(db) == []


def test_work_before_a_savepoint_is_left_for_the_user_to_save(db, waiting, session):
    db.execute("insert into t values (1)")
    db.execute("savepoint kept")
    notes = cancel(in_background, session, lambda: db.execute(ENDLESS), is_stuck=waiting)
    assert "to a savepoint" in notes
    db.execute("rollback to savepoint kept")
    assert rows(db) == [1]


@BOTH_THREADS
def test_pandas_on_sqlalchemy_keeps_its_connection(address, waiting, session, way):
    engine = sqlalchemy.create_engine(address.replace("postgresql", "postgresql+psycopg", 1))
    with engine.connect() as connection:
        connection.exec_driver_sql("create temporary table mine as select 7")
        connection.commit()
        cancel(way, session, lambda: pd.read_sql(ENDLESS, connection), is_stuck=waiting)
        assert waiting() == 0
        assert pd.read_sql("select * from mine", connection).values.tolist() == [[7]]
    engine.dispose()


def test_an_async_query_stops_and_its_connection_works(address, waiting, session):
    answers = []

    async def query():
        async with await psycopg.AsyncConnection.connect(address) as db:
            try:
                await db.execute(ENDLESS)
            finally:
                answers.append(await (await db.execute("select 7")).fetchone())

    step = session.submit(query)
    wait_until(waiting)
    cancel_and_wait(step)
    assert (waiting(), answers) == (0, [(7,)])


def test_a_timeout_of_the_users_own_is_left_to_psycopg(address, session):
    async def query():
        async with await psycopg.AsyncConnection.connect(address) as db:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(db.execute(ENDLESS), 0.2)
            return db.info.transaction_status.name

    assert session.run(query) == "INERROR"


def test_the_servers_own_timeout_is_still_its_error(db, session):
    db.execute("set statement_timeout = 20")
    with pytest.raises(psycopg.errors.QueryCanceled, match="statement timeout"):
        session.run(db.execute, ENDLESS)


def test_a_shielded_query_outlasts_its_own_cancel_and_anothers(
    address, admin, db, waiting, session
):
    admin.execute("select pg_advisory_lock(1)")

    def query():
        with nbcancel.shield():
            db.execute("insert into t select 1 from pg_advisory_xact_lock(1)")

    work = Work(query, is_stuck=waiting)
    shielded = session.submit(work)
    work.wait_until_stuck()
    shielded.cancel()
    with psycopg.connect(address) as other:
        cancel(in_background, session, lambda: other.execute(ENDLESS), None, lambda: waiting() == 2)
    wait_until(lambda: shielded.notes, "the note about the shield")
    admin.execute("select pg_advisory_unlock(1)")
    cancel_and_wait(shielded)
    assert rows(db) == [1]
