"""psycopg2, PyMySQL, mysqlclient and pyodbc, against real servers."""

import contextlib
import io
import itertools
import os
import shutil
import struct
import threading

import pandas as pd
import pytest

import nbcancel
from nbcancel.adapters.registry import registry
from tests.adapters.databases import drivers, mariadb, postgres
from tests.adapters.databases.drivers import run
from tests.adapters.databases.proxy import Proxy
from tests.adapters.ways import WAYS, Work, cancel, cancel_and_wait, in_background, on_this_thread
from tests.harness.kernel import Kernel
from tests.harness.recoveries import needs, recover
from tests.harness.waiting import wait_until

MYSQL = ["pymysql", "MySQLdb"]
ALL = ["psycopg2", "pyodbc", *MYSQL]
BOTH_THREADS = pytest.mark.parametrize("way", [on_this_thread, in_background])
MANY_ROWS = "select seq, repeat('x', mod(seq, 50)) from seq_1_to_10000000000"

pytestmark = [
    needs(*ALL, "psycopg", "sqlalchemy"),
    pytest.mark.skipif(
        not (postgres.find_programs() and mariadb.find_program() and shutil.which("isql")),
        reason="needs PostgreSQL, MariaDB and unixODBC",
    ),
    pytest.mark.filterwarnings("ignore:pandas only supports"),
]


def using(*names):
    return pytest.mark.parametrize("driver", names, indirect=True)


@pytest.fixture(scope="module")
def servers():
    with postgres.running_server() as address, mariadb.running_server() as server:
        yield address, server


@pytest.fixture(params=ALL)
def driver(request, servers):
    name = request.param
    address, server = servers
    chosen = (
        drivers.on_mariadb(name, server) if name in MYSQL else drivers.on_postgres(name, address)
    )
    with chosen as driver:
        driver.ask("drop table if exists t")
        driver.ask("create table t(x int)")
        yield driver
        driver.end_all()


@pytest.fixture
def connect(driver):
    made = []
    yield lambda **changes: made.append(driver.connect(**changes)) or made[-1]
    for connection in made:
        with contextlib.suppress(driver.module.Error):
            connection.close()


@pytest.fixture
def db(connect):
    return connect()


@pytest.fixture
def proxy(driver):
    with contextlib.closing(Proxy(driver.port)) as proxy:
        yield proxy


@pytest.fixture
def stop(driver, session):
    """Cancels ``fn()`` once the server is at it, checks that it has stopped, gives the notes."""

    def stop(fn, way=in_background, clean_up=None, is_stuck=driver.waiting):
        notes = cancel(way, session, fn, clean_up, is_stuck)
        wait_until(lambda: not driver.running(), "the server to be quiet")
        assert "may still be running" not in notes
        return notes

    return stop


@pytest.fixture
def endless_patience(monkeypatch):
    monkeypatch.setattr("nbcancel.adapters.databases.query_stopper._UNANSWERED_SECONDS", 600)


def rows(db):
    return [x for (x,) in run(db, "select x from t order by x")]


def stop_busy(session, way, fn, has_begun):
    """For work that does not stay in one place. Gives the notes."""
    work = Work(fn)
    work.wait_until_stuck = lambda: wait_until(lambda: work.seen or has_begun())
    step = way(session, work)
    work.check(step.notes)
    notes = " ".join(note for note in step.notes if "did not stop at once" not in note)
    assert "may still be running" not in notes
    return notes


class TestEveryDriver:
    @pytest.mark.parametrize("way", WAYS)
    def test_the_query_stops_and_clean_up_code_can_write(self, driver, db, stop, way):
        stop(lambda: run(db, driver.endless), way, lambda: run(db, "insert into t values (1)"))
        assert rows(db) == [1]

    def test_the_cursor_has_no_result_and_can_be_used_again(self, driver, db, stop):
        cursor = db.cursor()
        cursor.execute("select 5")
        stop(lambda: cursor.execute(driver.endless))
        with pytest.raises(driver.module.ProgrammingError):
            cursor.fetchall()
        cursor.execute("select 7")
        assert cursor.fetchone()[0] == 7

    def test_pandas_reading_from_the_driver(self, driver, db, stop):
        stop(lambda: pd.read_sql(driver.endless, db))
        assert rows(db) == []

    def test_a_wait_for_a_lock(self, driver, db, connect, stop):
        driver.ask("insert into t values (1)")
        run(connect(), "update t set x = 2")
        stop(lambda: run(db, "update t set x = 3"))
        assert rows(db) == [1]

    @BOTH_THREADS
    def test_executemany_of_quick_statements(self, driver, db, session, way):
        statement = f"update t set x = 1 where x = length({driver.parameter})"
        many = [("a",)] * 3_000_000
        stop_busy(session, way, lambda: db.cursor().executemany(statement, many), driver.running)
        assert rows(db) == []

    @BOTH_THREADS
    def test_a_loop_of_quick_queries_is_never_left_out_of_step(self, driver, db, session, way):
        answers = []
        if driver.name not in MYSQL:
            db.autocommit = True  # on a busy machine a query is slow enough to be cancelled

        def loop():
            for number in itertools.count():
                assert run(db, f"select {number}") == [(number,)]
                answers.append(number)

        for _ in range(5):
            answers.clear()
            assert stop_busy(session, way, loop, lambda: answers) == ""
            assert run(db, "select -1") == [(-1,)]

    def test_a_shielded_query_runs_to_its_end(self, driver, db, connect, session):
        driver.ask("insert into t values (1)")
        run(locker := connect(), "update t set x = 2")

        def update():
            with nbcancel.shield():
                run(db, "update t set x = x + 1")

        step = session.submit(update)
        wait_until(driver.waiting)
        step.cancel()
        wait_until(lambda: step.notes, "the note about the shield")
        locker.commit()
        cancel_and_wait(step)
        assert rows(db) == [3]

    def test_a_force_ends_the_query_too(self, driver, db, session):
        step = session.submit(run, db, driver.endless)
        wait_until(driver.waiting)
        step.cancel(force=True)
        wait_until(lambda: step.done() and not driver.running())

    def test_errors_are_the_drivers_own(self, driver, db):
        def errors():
            found = []
            closed = db.cursor()
            closed.close()
            for call in (
                lambda: run(db, "select nonsense from"),
                lambda: closed.execute("select 1"),
                lambda: db.cursor().executemany("select 1", 5),
            ):
                with pytest.raises(Exception) as caught:
                    call()
                found.append((caught.type, caught.value.args))
                db.rollback()
            return found

        stock = errors()
        with nbcancel.Session() as session:
            assert session.run(errors) == stock

    def test_closing_the_session_removes_the_hooks(self, driver, db):
        kinds = {*type(db).__mro__, *type(db.cursor()).__mro__, *driver.module.DataError.__mro__}
        stock = {kind: dict(vars(kind)) for kind in kinds}
        with nbcancel.Session():
            assert {kind: dict(vars(kind)) for kind in kinds} != stock
        assert {kind: dict(vars(kind)) for kind in kinds} == stock
        assert rows(db) == []


@using("psycopg2", *MYSQL)
class TestSQLAlchemy:
    @pytest.fixture
    def engine(self, driver):
        import sqlalchemy

        engine = sqlalchemy.create_engine(f"{driver.dialect}://", creator=driver.connect)
        with engine.begin() as connection:
            connection.exec_driver_sql("create temporary table mine as select 7 as x")
        yield engine
        engine.dispose()

    @BOTH_THREADS
    def test_the_pool_keeps_its_connection(self, driver, engine, stop, way):
        stop(lambda: pd.read_sql(driver.endless, engine), way)
        assert pd.read_sql("select * from mine", engine).values.tolist() == [[7]]

    def test_a_stream_that_is_left_between_two_chunks(self, driver, engine, stop):
        query = MANY_ROWS if driver.name in MYSQL else "select generate_series(1, 10000000000)"
        chunks = []

        def read():
            with engine.connect().execution_options(stream_results=True) as connection:
                for chunk in pd.read_sql(query, connection, chunksize=10):
                    chunks.append(chunk)
                    threading.Event().wait()

        stop(read, is_stuck=lambda: chunks)
        assert pd.read_sql("select * from mine", engine).values.tolist() == [[7]]


@using("psycopg2", *MYSQL)
class TestServerThatDoesNotAnswer:
    @pytest.fixture
    def db(self, connect, proxy):
        db = connect(port=proxy.port)
        proxy.is_open.clear()
        return db

    def test_the_connection_is_closed_and_the_user_is_told(self, driver, db, session):
        notes = cancel(
            on_this_thread, session, lambda: run(db, driver.endless), None, driver.waiting
        )
        assert "may still be running: the server does not answer" in notes
        with pytest.raises(driver.module.Error):
            run(db, "select 1")

    @pytest.mark.usefixtures("endless_patience")
    def test_a_force_does_not_wait_for_it(self, driver, db, proxy, session):
        work = Work(lambda: run(db, driver.endless))
        step = session.submit(work)
        wait_until(driver.waiting)
        step.cancel()
        wait_until(lambda: proxy.accepted == 2, "the request")
        step.cancel(force=True)
        wait_until(lambda: work.seen)
        assert isinstance(work.seen[0], nbcancel.Cancelled)
        assert "connection has been closed" in " ".join(step.notes)

    @pytest.mark.usefixtures("endless_patience")
    def test_clean_up_waits_for_a_late_request(self, driver, db, connect, proxy, session):
        """The query ends by itself while the request is held up, and no other may begin."""
        driver.ask("insert into t values (1)")
        run(locker := connect(), "update t set x = 2")
        was_open = []
        work = Work(
            lambda: run(db, "update t set x = 3"), lambda: was_open.append(proxy.is_open.is_set())
        )
        step = session.submit(work)
        wait_until(driver.waiting)
        step.cancel()
        wait_until(lambda: proxy.accepted == 2, "the request")
        locker.rollback()
        wait_until(lambda: not driver.running())
        with contextlib.suppress(AssertionError):
            wait_until(lambda: work.seen, timeout=0.2)
        proxy.is_open.set()
        cancel_and_wait(step)
        work.check()
        assert was_open == [True]


@using("psycopg2", "pyodbc")
def test_the_query_of_another_thread_on_the_same_connection_goes_on(driver, db, session):
    cursor = db.cursor()
    driver.ask("select pg_advisory_lock(1)")
    theirs = session.submit(run, db, "select 7 from pg_advisory_xact_lock(1)")
    wait_until(driver.waiting)
    work = Work(lambda: cursor.execute("select 1"))
    step = session.submit(work)
    work.wait_until_stuck()
    step.cancel()
    wait_until(lambda: step.notes, "a note")
    driver.ask("select pg_advisory_unlock(1)")
    assert theirs.result() == [(7,)]
    cancel_and_wait(step)
    assert "using the same connection" in " ".join(step.notes)


@using("psycopg2")
class TestPsycopg2:
    ENDLESS = drivers.Postgres.endless
    SLOW_ROWS = "select pg_sleep(x * 600) from generate_series(0, 1) x"

    def named(self, db):
        cursor = db.cursor("named")
        cursor.execute(self.SLOW_ROWS)
        return cursor

    def loop(self, db):
        for _ in enumerate(self.named(db)):
            pass

    def in_with_block(self, db):
        with db, db.cursor() as cursor:
            cursor.execute("insert into t values (1)")
            cursor.execute(self.ENDLESS)

    def with_factory(self, db):
        from psycopg2.extras import RealDictCursor

        db.cursor(cursor_factory=RealDictCursor).execute(self.ENDLESS)

    def commit(self, db):
        run(
            db,
            "create function pg_temp.slow() returns trigger language plpgsql as "
            "'begin perform pg_sleep(600); return null; end';"
            "create constraint trigger slow after insert on t initially deferred "
            "for each row execute function pg_temp.slow(); insert into t values (1)",
        )
        db.commit()

    def after_own_begin(self, db):
        db.autocommit = True
        run(db, "begin; insert into t values (1)")
        run(db, self.ENDLESS)

    def fetchall(self, db):
        self.named(db).fetchall()

    def fetchone(self, db):
        cursor = self.named(db)
        cursor.fetchone(), cursor.fetchone()

    def procedure(self, db):
        db.cursor().callproc("pg_sleep", [600])

    def copy_out(self, db):
        db.cursor().copy_expert(f"copy ({self.ENDLESS}) to stdout", io.StringIO())

    @BOTH_THREADS
    @pytest.mark.parametrize(
        "spelling",
        [
            loop, in_with_block, with_factory, commit, after_own_begin, fetchall, fetchone,
            procedure, copy_out,
        ],
    )  # fmt: skip
    def test_it_does_not_matter_how_the_call_is_written(self, db, stop, way, spelling):
        stop(lambda: spelling(self, db), way)
        assert rows(db) == []

    @BOTH_THREADS
    def test_an_endless_copy_to_a_file(self, driver, db, session, way):
        statement = "copy (select generate_series(1, 10000000000)) to stdout"
        with open(os.devnull, "w") as file:
            stop_busy(
                session, way, lambda: db.cursor().copy_expert(statement, file), driver.running
            )
        assert rows(db) == []

    @BOTH_THREADS
    def test_an_endless_copy_from_a_file(self, driver, db, session, way):
        class Endless(io.TextIOBase):
            def read(self, size):
                return "1\n"

        stop_busy(session, way, lambda: db.cursor().copy_from(Endless(), "t"), driver.running)
        assert rows(db) == []

    def test_copy_still_tells_text_from_bytes_and_reports_a_bad_file(self, driver, db, session):
        text, data, closed = io.StringIO(), io.BytesIO(), io.StringIO()
        closed.close()
        session.run(lambda: db.cursor().copy_from(file=io.StringIO("7\n"), table="t"))
        for file in (text, data):
            session.run(db.cursor().copy_expert, "copy t to stdout", file)
        assert (text.getvalue(), data.getvalue()) == ("7\n", b"7\n")
        with pytest.raises(driver.module.Error, match=r"error in \.read\(\) call: ValueError"):
            session.run(db.cursor().copy_from, closed, "t")

    def test_a_rollback_is_told_only_if_there_was_something_to_lose(self, db, stop):
        assert stop(lambda: run(db, self.ENDLESS)) == ""
        run(db, "insert into t values (1)")
        assert "rolled back" in stop(lambda: run(db, self.ENDLESS))
        assert rows(db) == []

    def test_work_before_a_savepoint_is_left_for_the_user_to_save(self, db, stop):
        run(db, "insert into t values (1)")
        run(db, "savepoint kept")
        assert "to a savepoint" in stop(lambda: run(db, self.ENDLESS))
        run(db, "rollback to savepoint kept")
        assert rows(db) == [1]

    def test_the_servers_own_timeout_is_still_its_error(self, driver, db, session):
        run(db, "set statement_timeout = 20")
        with pytest.raises(driver.module.errors.QueryCanceled, match="statement timeout"):
            session.run(run, db, self.ENDLESS)


@using(*MYSQL)
class TestMySQL:
    ENDLESS = drivers.MySQL.endless

    @pytest.fixture
    def procedure(self, driver):
        body = f"begin select 1; {self.ENDLESS}; end"
        driver.ask(f"create or replace definer = tester procedure slow() {body}")

    def call_procedure(self, db):
        cursor = db.cursor()
        cursor.callproc("slow")
        cursor.nextset()

    def test_a_query_that_returns_normally_when_killed(self, db, stop):
        stop(lambda: run(db, "select benchmark(1e12, md5('x'))"))
        assert rows(db) == []

    def test_a_procedure(self, db, procedure, stop):
        stop(lambda: self.call_procedure(db))
        assert rows(db) == []

    def test_statements_that_are_still_to_come_do_not_run(self, connect, stop):
        db = connect(client_flag=1 << 16)  # several statements at once
        cursor = db.cursor()

        def begin_and_do_something_else():
            cursor.execute(f"select 1; {self.ENDLESS}; insert into t values (1)")
            threading.Event().wait()

        stop(begin_and_do_something_else)
        assert rows(db) == []

    def test_a_procedure_with_another_users_rights_cannot_be_killed(self, driver, db, session):
        driver.ask(f"create or replace procedure theirs() {self.ENDLESS}")
        sleeping = "select id from information_schema.processlist where state = 'User sleep'"
        call = db.cursor().callproc
        notes = cancel(
            in_background, session, lambda: call("theirs"), None, lambda: driver.ask(sleeping)
        )
        assert "another user's rights" in notes
        driver.ask(f"kill {driver.ask(sleeping)[0][0]}")

    def test_the_low_level_interface(self, db, stop):
        stop(lambda: db.query(self.ENDLESS) or db.store_result())
        assert rows(db) == []

    @BOTH_THREADS
    @pytest.mark.parametrize(
        ("kind", "read"),
        [("DictCursor", list), ("SSCursor", list), ("SSDictCursor", lambda c: c.fetchall())],
        ids=["buffered", "loop", "fetchall"],
    )
    def test_a_big_result_that_is_being_read(self, driver, db, session, way, kind, read):
        cursor = db.cursor(getattr(driver.cursors, kind))
        stop_busy(session, way, lambda: (cursor.execute(MANY_ROWS), read(cursor)), driver.waiting)
        with pytest.raises(driver.module.ProgrammingError):
            cursor.fetchone()
        assert (driver.running(), rows(db)) == (0, [])

    def test_the_stream_of_an_earlier_step_is_left_alone(self, driver, db, session):
        cursor = db.cursor(driver.cursors.SSCursor)
        session.run(cursor.execute, "select seq from seq_1_to_3")
        cancel(on_this_thread, session, threading.Event().wait)
        assert list(cursor) == [(1,), (2,), (3,)]

    def test_an_open_transaction_is_kept_and_the_user_is_told(self, db, stop):
        assert stop(lambda: run(db, self.ENDLESS)) == ""
        run(db, "insert into t values (1)")
        assert "still open" in stop(lambda: run(db, "update t set x = sleep(600)"))
        assert rows(db) == [1]

    @pytest.mark.parametrize("how", ["socket", "tls", "file"])
    def test_the_second_connection_logs_in_like_the_first(
        self, driver, session, stop, how, tmp_path
    ):
        options = tmp_path / "my.cnf"
        options.write_text(f"[client]\npassword={mariadb.PASSWORD}\n")
        checked = {"ca": driver.server.certificate, "check_hostname": False}
        changes = {
            "socket": {"host": "localhost", "unix_socket": driver.server.socket},
            "tls": {"user": "secure", "ssl": checked},
            "file": {"read_default_file": str(options)},
        }[how]
        login = driver.login(**changes, init_command="insert into t values (1)", autocommit=True)
        if how == "file":
            del login["password"]
        with driver.module.connect(**login) as db:
            stop(lambda: run(db, self.ENDLESS))
            assert rows(db) == [1]

    def test_a_connection_that_has_connected_again(self, driver, db, stop):
        run(db, "select 1")
        db.close()
        db.connect() if driver.name == "pymysql" else db.__init__(**driver.login())
        stop(lambda: run(db, self.ENDLESS))

    def test_through_a_tunnel(self, connect, proxy, procedure, stop):
        db = connect(port=proxy.port)
        stop(lambda: run(db, self.ENDLESS))
        stop(lambda: self.call_procedure(db))

    def test_a_number_that_is_somebody_elses_is_not_killed(
        self, driver, db, connect, proxy, session
    ):
        number = struct.pack("<I", db.thread_id())

        def give_their_number(greeting):
            at = greeting.index(b"\0", 5) + 1
            return greeting[:at] + number + greeting[at + 4 :]

        proxy.rewrite_greeting = give_their_number
        mine = connect(port=proxy.port)
        driver.ask("select get_lock('held', 0)")
        theirs = session.submit(run, db, "select get_lock('held', 600)")
        wait_until(driver.waiting)
        notes = cancel(
            on_this_thread,
            session,
            lambda: run(mine, self.ENDLESS),
            None,
            lambda: driver.waiting() == 2,
        )
        assert "could not find it" in notes
        driver.ask("select release_lock('held')")
        assert theirs.result() == [(1,)]

    def test_a_refused_second_connection(self, driver, connect, session):
        db = connect(user="single")
        notes = cancel(in_background, session, lambda: run(db, self.ENDLESS), None, driver.waiting)
        assert "may still be running: the second connection" in notes
        assert not db.open


@using("MySQLdb")
def test_a_password_is_not_sent_with_less_care_than_the_user_chose(driver, connect):
    db = connect(user="secure", ssl={"ca": driver.server.certificate})
    with nbcancel.Session() as session:
        notes = cancel(
            in_background, session, lambda: run(db, driver.endless), None, driver.waiting
        )
    assert "before nbcancel was loaded" in notes


@using("pyodbc")
class TestODBC:
    def test_a_cursor_that_has_no_name(self, driver, db, stop):
        assert "in a transaction" in stop(lambda: db.execute(driver.endless).fetchall())
        db.rollback()
        db.autocommit = True
        assert stop(lambda: db.cursor().execute(driver.endless)) == ""

    def test_a_server_that_does_not_answer_is_named(self, driver, connect, proxy, session):
        db = connect(port=proxy.port)
        proxy.is_open.clear()
        work = Work(lambda: run(db, driver.endless))
        step = session.submit(work)
        wait_until(driver.waiting)
        step.cancel()
        wait_until(lambda: "ODBC query may still be running" in " ".join(step.notes))
        proxy.is_open.set()
        cancel_and_wait(step)
        work.check()
        assert rows(db) == []


CELL = """
import {driver.name}
db = {driver.name}.connect(**{login!r})
try:
    db.cursor().execute({driver.endless!r})
except Exception as error:
    print('wrong', repr(error))
finally:
    cursor = db.cursor()
    cursor.execute('select 7')
    print('cleaned up', cursor.fetchone()[0])
    db.close()
    del db, cursor
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBCANCEL_LOG", str(folder / "log"))
        kernel = Kernel(folder)
    with kernel:
        kernel.run("%%step\npass")
        yield kernel


@pytest.mark.parametrize("magic", ["", "%%step"])
def test_one_stop_in_a_kernel(shared_kernel, driver, magic):
    cell = shared_kernel.start(magic + CELL.format(driver=driver, login=driver.login()))
    wait_until(driver.waiting)
    shared_kernel.stop()
    assert (cell.wait().ename, cell.stdout.strip()) == ("Cancelled", "cleaned up 7")
    assert "During handling" not in cell.traceback
    assert driver.running() == 0
    log = (shared_kernel.folder / "log").read_text()
    assert "to end a query" in log
    assert mariadb.PASSWORD not in log


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("pymysql", "pymysql.connections.MySQLResult", "_finish_unbuffered_query"),
        ("pymysql", "pymysql.connections.MySQLResult", "_read_rowdata_packet"),
        ("pymysql", "pymysql.connections.Connection", "_read_packet"),
        ("MySQLdb", "MySQLdb._mysql", "result"),
    ],
)
def test_a_missing_private_name_gives_one_warning(monkeypatch, module, owner, name):
    monkeypatch.delattr(f"{owner}.{name}")
    monkeypatch.setattr(registry, "_warned", set())
    with pytest.warns(RuntimeWarning, match=f"cannot reach into {module}.*{name}") as caught:
        nbcancel.Session().close()
    assert len(caught) == 1


@using("psycopg2")
def test_a_commit_that_is_cancelled_says_that_its_changes_are_gone(db, driver, stop):
    run(
        db,
        "create function pg_temp.slow() returns trigger language plpgsql "
        f"as $$ begin execute $q${driver.endless}$q$; end $$",
    )
    deferred = "after insert on t initially deferred for each row execute function pg_temp.slow()"
    run(db, f"create constraint trigger slow {deferred}")
    db.commit()
    run(db, "insert into t values (1)")
    assert "since the last commit are gone" in stop(db.commit)
    assert rows(db) == []


@using("MySQLdb")
def test_a_connection_that_a_crash_has_cut_is_named(driver, kernel):
    kernel.run(f"import MySQLdb; db = MySQLdb.connect(**{driver.login()!r})")
    after = recover(kernel, "crash", "db.cursor().execute('select 1')")
    assert "a network connection" in after.says_of("db")


@needs("asyncpg")
@using("psycopg2")
def test_asyncpg_ends_its_query_by_itself(driver, servers, kernel):
    kernel.run(f"import asyncpg; db = await asyncpg.connect({servers[0]!r})")
    cell = kernel.start(f"await db.fetch({driver.endless!r})", stop_on_error=False)
    wait_until(driver.waiting)
    kernel.stop()
    assert cell.wait().ename == "Cancelled"
    assert kernel.run("print(await db.fetchval('select 7'))").stdout == "7\n"
