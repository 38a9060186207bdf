import pytest

from tests.harness.browser import open_notebook

LOAD = "%load_ext nbcancel\nimport hashlib, nbcancel, os, time; session = nbcancel.get_session()"


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with open_notebook(tmp_path_factory.mktemp("lab"), [LOAD]) as lab:
        lab.run(0)
        yield lab


@pytest.fixture
def lab(shared_lab):
    """JupyterLab with the extension loaded. A file's tests share it, as it is slow to start."""
    yield shared_lab
    shared_lab.set_cells("%cancel all --force")
    shared_lab.run(0)
