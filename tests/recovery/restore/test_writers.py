"""A file that is whole only once it is closed can be read after any recovery."""

import pytest

from tests.harness.recoveries import RESTARTS, ROLLBACKS, needs, recover, recovered
from tests.harness.stuck import FREES_THE_GIL, force

pytestmark = needs("h5py", "openpyxl", "pyarrow", "xlsxwriter")

SETUP = """
import h5py, io, tarfile, zipfile, pandas as pd, pyarrow as pa, pyarrow.parquet as pq
archive = zipfile.ZipFile('a.zip', 'w', zipfile.ZIP_DEFLATED)
tar, hdf5 = tarfile.open('a.tar', 'w'), h5py.File('a.h5', 'w')
excel, charts = pd.ExcelWriter('a.xlsx', 'openpyxl'), pd.ExcelWriter('c.xlsx', 'xlsxwriter')
parquet = pq.ParquetWriter('a.parquet', pa.schema({'when': pa.string()}))
file = open('b.parquet', 'wb'); wrapping = pq.ParquetWriter(file, parquet.schema)
arrow = pa.ipc.new_file('a.arrow', parquet.schema)
with zipfile.ZipFile('c.zip', 'w') as first:
    for n in range(99): first.writestr(str(n), '')
    first.writestr('1before', '')
older = zipfile.ZipFile('c.zip', 'a')
group = hdf5.create_group('group')
with zipfile.ZipFile('b.zip', 'w') as done, pd.ExcelWriter('b.xlsx') as saved:
    pd.DataFrame().to_excel(saved)
WRITE = {
    'archive': lambda when: archive.writestr(when, when * 9),
    'tar': lambda when: (tar.addfile(tarfile.TarInfo(when)), tar.fileobj.flush()),
    'excel': lambda when: pd.DataFrame({'a': [1]}).to_excel(excel, sheet_name=when),
    'charts': lambda when: pd.DataFrame({'a': [1]}).to_excel(charts, sheet_name=when),
    'hdf5': lambda when: (group.create_dataset(when, data=[1]), hdf5.flush()),
    'parquet': lambda when: parquet.write_table(pa.table({'when': [when]})),
    'wrapping': lambda when: (wrapping.write_table(pa.table({'when': [when]})), file.flush()),
    'arrow': lambda when: arrow.write_table(pa.table({'when': [when]})),
    'older': lambda when: when == '1before' or older.writestr(when, when),
}
def write_all(when):
    for write in WRITE.values(): write(when)
write_all('1before')
"""
READ = {
    "archive": "import zipfile as z; a = z.ZipFile('a.zip'); r = a.testzip() or a.namelist()",
    "tar": "import tarfile; r = tarfile.open('a.tar').getnames()",
    "excel": "import openpyxl; r = openpyxl.load_workbook('a.xlsx').sheetnames",
    "charts": "import openpyxl; r = openpyxl.load_workbook('c.xlsx').sheetnames",
    "hdf5": "import h5py; r = h5py.File('a.h5')['group']",
    "parquet": "import pyarrow.parquet as q; r = q.ParquetFile('a.parquet').read()[0].to_pylist()",
    "wrapping": "import pyarrow.parquet as q; r = q.ParquetFile('b.parquet').read()[0].to_pylist()",
    "arrow": "import pyarrow as pa; r = pa.ipc.open_file('a.arrow').read_all()[0].to_pylist()",
    "older": "import zipfile; r = zipfile.ZipFile('c.zip').namelist()[99:]",
}
CLOSED_FOR_GOOD = ("parquet", "wrapping", "arrow", "charts")


def on_disk(after, name):
    return after.outside(f"{READ[name]}; print(*r)")


class TestLeftAlone:
    @pytest.fixture(scope="class", params=["force", *RESTARTS])
    @classmethod
    def after(cls, request, tmp_path_factory):
        with recovered(tmp_path_factory, request.param, SETUP) as after:
            yield after

    @pytest.mark.parametrize("name", READ)
    def test_it_goes_on_or_is_closed_properly(self, after, name):
        if name in CLOSED_FOR_GOOD and after.way in RESTARTS:
            assert "closed properly" in after.says_of(name)
            assert on_disk(after, name) == "1before"
            return
        after.kernel.run(f"WRITE[{name!r}]('3after'); {name}.close(); file.flush()")
        assert (after.says_of(name), on_disk(after, name)) == ("", "1before 3after")

    def test_one_that_had_been_closed_is_no_loss(self, after):
        assert after.says_of("done") + after.says_of("saved") == ""


class TestUsedByTheCell:
    @pytest.fixture(scope="class", params=[*ROLLBACKS, "move"])
    @classmethod
    def after(cls, request, tmp_path_factory):
        with recovered(tmp_path_factory, request.param, SETUP, "write_all('2during')") as after:
            yield after

    @pytest.mark.parametrize("name", ["archive", "older", "tar", "hdf5", "parquet", "wrapping"])
    def test_it_is_named_and_raises_and_its_file_is_whole(self, after, name):
        assert after.says_of(name)
        assert after.kernel.attempt(f"WRITE[{name!r}]('3stale')").status == "error"
        assert after.kernel.run(f"{name} = None; __import__('gc').collect();").text == ""
        # Only the crashed process knew where the cell's rows lie.
        is_gone = name in CLOSED_FOR_GOOD and after.way == "crash"
        assert on_disk(after, name) == "1before" + " 2during" * (not is_gone)

    def test_a_writer_of_arrow_is_named_and_closed_unless_it_crashed(self, after):
        assert after.says_of("arrow")
        assert after.kernel.attempt("WRITE['arrow']('3stale')").status == "error"
        if after.way != "crash":
            assert on_disk(after, "arrow") == "1before 2during"

    def test_a_workbook_is_in_memory_and_so_is_rolled_back(self, after):
        after.kernel.run("WRITE['excel']('3after'); excel.close()")
        assert on_disk(after, "excel") == "1before 3after"


@pytest.mark.parametrize(("way", "members"), [("crash", "['a']"), ("deep", "['a', 'b']")])
def test_a_zip_with_a_member_half_written_keeps_the_others(kernel, way, members):
    kernel.run("import zipfile; archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('a', '')")
    after = recover(kernel, way, "member = archive.open('b', 'w'); member.write(b'x' * 10**5)")
    kernel.run("archive.close()" if way == "deep" else "pass")
    assert after.outside("import zipfile; print(zipfile.ZipFile('a.zip').namelist())") == members


def test_a_cell_that_is_stuck_with_h5pys_lock_can_be_forced_without_a_snapshot(kernel):
    kernel.run("%config NbCancel.snapshot = 'off'\nimport h5py; file = h5py.File('a.h5', 'w')")
    assert "file (" in force(kernel, "h5py._objects.phil.acquire()", FREES_THE_GIL).stderr
