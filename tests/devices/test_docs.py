from tests.devices.support import run_script
from tests.harness.docs import examples


def test_the_script_of_the_reference_runs(tmp_path):
    (script,) = examples("reference.md")
    assert run_script(tmp_path, script) == "[1, 2, 3]\n"
