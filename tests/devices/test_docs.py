import pytest

from tests.devices.support import run_script
from tests.harness.docs import examples

EXAMPLES = examples("devices.md")


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_examples_of_the_devices_page_run(tmp_path, number):
    assert run_script(tmp_path, f"{EXAMPLES[number]}\nprint('ran')").endswith("ran\n")
