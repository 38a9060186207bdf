import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.harness.docs import examples


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_the_examples_in_the_docs_run_as_a_script(tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples("libraries.md")))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["stopped", "('still works',)"], done.stderr
