"""Stop, the Cancel button and timeouts reach libraries in plain cells and in workers."""

import sqlite3
from importlib.util import find_spec
from pathlib import Path

import pytest

import nbcancel
from tests.adapters.databases.test_sqlite import ENDLESS as SQLITE_QUERY
from tests.harness.kernel import Kernel

ROOT = Path(__file__).parents[3]
DUCKDB_QUERY = "select sum(a.range * b.range % 7) from range(10000000) a, range(10000000) b"

pytestmark = pytest.mark.skipif(not find_spec("duckdb"), reason="needs DuckDB")

CELL = """
{name} = True
import sqlite3, duckdb
from tests.adapters.ways import announce_when_stuck
db = {library}.connect(':memory:')
db.execute('create table t as select 7')
try:
    announce_when_stuck('querying')
    db.execute({query!r}).fetchall()
except Exception as error:
    print('wrong', repr(error))
finally:
    print('cleaned up', db.execute('select * from t').fetchall())
    del db
"""
QUERIES = {"sqlite3": SQLITE_QUERY, "duckdb": DUCKDB_QUERY}


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("libraries")) as kernel:
        kernel.run(f"import sys, duckdb; sys.path.insert(0, {str(ROOT)!r})")
        kernel.run("%%step\nimport duckdb, tests.adapters.ways")
        kernel.run("%steps")
        yield kernel


@pytest.mark.parametrize("library", QUERIES)
@pytest.mark.parametrize(
    ("magic", "how"),
    [
        ("", "stop"),
        ("", "button"),
        ("%%timeout 1", "deadline"),
        ("%%step", "stop"),
        ("%%step --timeout 1", "deadline"),
    ],
)
def test_a_query_stops_and_its_clean_up_runs(shared_kernel, library, magic, how):
    name = f"{library}_by_{how}"  # the button of the cell before may be drawn late
    cell = shared_kernel.start(
        magic + CELL.format(name=name, library=library, query=QUERIES[library])
    )
    if how != "deadline":
        cell.wait_for("querying")
    if how == "stop":
        shared_kernel.stop()
    elif how == "button":
        shared_kernel.click("Cancel", of=name)
    assert cell.wait().ename == ("DeadlineExceeded" if how == "deadline" else "Cancelled")
    assert cell.stdout.replace("querying", "").strip() == "cleaned up [(7,)]"
    assert "interrupted" not in cell.traceback.lower()


def test_closing_the_last_session_removes_every_hook():
    import distributed
    import duckdb
    import psycopg
    import sqlalchemy
    import tqdm

    from nbcancel.cancel import deliveries

    classes = [sqlite3.OperationalError, duckdb.Error, distributed.Future, tqdm.tqdm]
    classes += [psycopg.Connection, psycopg.Cursor, psycopg.AsyncConnection, psycopg.AsyncCursor]

    def snapshot():
        listeners = list(sqlalchemy.create_engine("sqlite://").dialect.dispatch.handle_error)
        return [
            *(dict(vars(c)) for c in classes),
            listeners,
            [*deliveries.on_owed, *deliveries.before_raising],
        ]

    stock = snapshot()
    with nbcancel.Session():
        assert all(hooked != plain for hooked, plain in zip(snapshot(), stock, strict=True))
    assert snapshot() == stock
