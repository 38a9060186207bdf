"""Replacement workers start with their imports done, and only with the right ones."""

import importlib.util
import os

import pytest

import nbcancel
from tests.devices import work
from tests.devices.support import wait_for_imports


def replace_worker(session):
    with pytest.raises(nbcancel.DeviceLost):
        session.run(os._exit, 1, device="cpu")


def test_installed_packages_are_imported_ahead_until_a_reset(session, tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text("import tqdm")
    monkeypatch.syspath_prepend(tmp_path)
    session.run(exec, "import my_module", {}, device="cpu")
    wait_for_imports(session, "tqdm")
    replace_worker(session)
    assert session.run(work.is_imported, "tqdm", device="cpu")
    assert not session.run(work.is_imported, "my_module", device="cpu")
    session.reset_devices()
    assert not session.run(work.is_imported, "tqdm", device="cpu")


def test_a_change_of_environment_starts_from_nothing(session, monkeypatch):
    session.run(exec, "import tqdm", {}, device="cpu")
    wait_for_imports(session, "tqdm")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    replace_worker(session)
    assert not session.run(work.is_imported, "tqdm", device="cpu")


def test_what_a_worker_imported_under_its_own_settings_is_not_imported_ahead(session):
    session.run(exec, "import os; os.environ['TQDM_DISABLE'] = '1'; import tqdm", {}, device="cpu")
    wait_for_imports(session, "tqdm")
    replace_worker(session)
    assert not session.run(work.is_imported, "tqdm", device="cpu")


def test_a_package_imported_ahead_finds_what_other_layers_have(session, tmp_path, monkeypatch):
    site, layer = tmp_path / "site-packages", tmp_path / "layer" / "site-packages"
    for folder in (site, layer):
        folder.mkdir(parents=True)
        monkeypatch.syspath_prepend(folder)
    (site / "arrow.py").write_text("try: import extra\nexcept ImportError: extra = None")
    has_extra = "__import__('arrow').extra is not None"
    assert not session.run(eval, has_extra, {}, device="cpu")
    wait_for_imports(session, "arrow")
    (layer / "extra.py").touch()
    replace_worker(session)
    assert session.run(eval, has_extra, {}, device="cpu")
    wait_for_imports(session, "extra")
    replace_worker(session)
    assert session.run(work.is_imported, "arrow", device="cpu")
    assert session.run(eval, has_extra, {}, device="cpu")


def test_forks_of_one_fork_server_draw_different_numbers(session):
    draw = "__import__('numpy.random').random.rand()"
    session.run(eval, draw, {}, device="cpu")
    wait_for_imports(session, "numpy.random")
    draws = set()
    for _ in range(3):
        replace_worker(session)
        assert session.run(work.is_imported, "numpy.random", device="cpu")
        draws.add(session.run(eval, draw, {}, device="cpu"))
    assert len(draws) == 3


@pytest.mark.skipif(not importlib.util.find_spec("duckdb"), reason="needs duckdb")
def test_a_package_that_starts_threads_on_import_is_left_out(session):
    session.run(exec, "import duckdb, tqdm", {}, device="cpu")
    wait_for_imports(session, "tqdm")
    replace_worker(session)
    assert session.run(work.is_imported, "tqdm", device="cpu")
    query = "__import__('duckdb').sql('select sum(range) from range(3000000)').fetchall()[0][0]"
    assert session.run(eval, query, {}, device="cpu", timeout=60) == sum(range(3_000_000))
