"""Which modules count as installed, and which as the user's own."""

import pytest

from nbcancel.variables.modules.origins import is_installed
from tests.variables.state.ways import write_files


def test_a_layer_of_installed_packages_is_not_the_users_own(tmp_path):
    write_files(tmp_path, {"a-1.dist-info/RECORD": "a/__init__.py,,", "a/b.py": "", "mine.py": ""})
    assert is_installed("a.b", str(tmp_path / "a/b.py"))
    assert not is_installed("mine", str(tmp_path / "mine.py"))


def test_a_package_of_the_environment_is_installed():
    assert is_installed("pytest", pytest.__file__)
