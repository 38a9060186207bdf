"""A rollback of the kernel leaves its workers and their background steps alone."""

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import force


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def kernel(request, tmp_path_factory):
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        kernel.run("%%step\nimport os, time\nrows = (n for n in range(9)); worker = os.getpid()")
        wait = "while not os.path.exists({!r}): time.sleep(0.01)".format
        kernel.run(f"%%step --background\n{wait('began')}\nduring = 1")
        kernel.run(f"%%step --background\n{wait('go')}\nafterwards = 2")
        force(kernel)
        kernel.run("open('go', 'w').close()\n%wait")
        yield kernel


def test_a_step_that_ended_during_the_abandoned_cell_delivers(kernel):
    assert kernel.value("during") == 1


def test_a_step_that_ends_later_delivers(kernel):
    assert kernel.value("afterwards") == 2


def test_the_worker_keeps_its_residents(kernel):
    assert kernel.run("%%step\nnext(rows), worker == os.getpid()").result == "(0, True)"
