import re

import pytest

from tests.devices.support import ROOT, run_script

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/devices.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_examples_of_the_devices_page_run(tmp_path, number):
    assert run_script(tmp_path, f"{EXAMPLES[number]}\nprint('ran')").endswith("ran\n")
