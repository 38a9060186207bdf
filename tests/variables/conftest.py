import pytest

from tests.harness.kernel import Kernel


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    """One kernel for a whole file, with its worker started."""
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.run("%%step\npass")
        yield kernel


@pytest.fixture
def notebook(shared_kernel):
    shared_kernel.run("%reset -f")
    return shared_kernel
