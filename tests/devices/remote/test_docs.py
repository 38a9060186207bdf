import socket

import pytest

from tests.devices.support import run_script
from tests.harness.docs import examples

CELL, SCRIPT = examples("remote.md")


def test_the_cell_of_the_remote_page_runs(cluster, kernel):
    kernel.run(f"%devices connect {cluster.address}")
    kernel.run(CELL)
    assert kernel.value("host") == socket.gethostname()
    kernel.run("%devices disconnect cluster")


def test_its_script_runs(tmp_path):
    pytest.importorskip("distributed")
    assert run_script(tmp_path, SCRIPT) == "[3, 2, 1]\n"
