"""Installs into empty environments, from the package index that pip and uv are set up for."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.harness.waiting import wait_until_gone

ROOT = Path(__file__).parents[2]


def tool(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that is known to be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    tool("uv", "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture
def python(tmp_path):
    """The interpreter of an environment that holds nothing."""
    tool("venv", "--without-pip", tmp_path / "environment")
    yield tmp_path / "environment/bin/python"
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture
def check_the_main_job(python, start_kernel, monkeypatch):
    def check():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(python))
            patch.delenv("PYTHONPATH", raising=False)
            kernel = start_kernel()
        kernel.run("import os, nbcancel, numpy as np; data = np.arange(5); kernel = os.getpid()")
        kernel.run("%%step\ntotal = int(data.sum()); worker = os.getpid(); at = nbcancel.__file__")
        for path in kernel.value("nbcancel.__file__, at"):
            assert Path(path).is_relative_to(python.parents[1])
        kernel.run("%steps")

        stuck = kernel.start_stuck("%%step\ntotal = None\nsum(range(10**12))")
        kernel.stop()
        stuck.wait_for_advice()
        kernel.stop_again()
        assert stuck.wait().ename == "Cancelled"
        wait_until_gone(kernel.value("worker"))

        kernel.run("%%step\nworker = os.getpid()")
        assert "cpu" in kernel.run("%reset_devices").stdout
        wait_until_gone(kernel.value("worker"))
        assert kernel.run("%%step\ntotal + int(data[-1])").result == "14"
        assert kernel.value("data.tolist(), os.getpid() == kernel") == ([0, 1, 2, 3, 4], True)

        stuck = kernel.start_stuck("total = None\nsum(range(10**12))")  # and in a plain cell
        kernel.stop()
        kernel.stop_again()
        assert stuck.wait().ename == "Cancelled"
        assert kernel.value("total") == 10

    return check


def test_the_wheel_holds_the_package_with_its_type_marker_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "nbcancel").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "nbcancel/py.typed" in shipped
    assert shipped == sources


def test_the_wheel_installs_and_does_the_main_job(wheel, python, check_the_main_job):
    tool("uv", "pip", "install", "--python", python, wheel)
    check_the_main_job()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
def test_a_git_url_installs_and_does_the_main_job(python, check_the_main_job):
    """This is the last commit, without changes that are not committed."""
    tool("pip", "--python", python, "install", "--no-compile", f"git+{ROOT.as_uri()}")
    check_the_main_job()
