"""CuPy's arrays through each kind of restart, on the stand-in and on a GPU."""

import pytest

from tests.gpus import machines
from tests.gpus.stand_in import USE_DRIVER
from tests.harness.stuck import FREES_THE_GIL, crash

DEEP_RESET = "%reset_devices --deep --yes"
ARRAYS = """
import cupy, numpy
weights = alias = cupy.asarray(numpy.arange(6.0).reshape(2, 3))
view = weights[:, 1:]
box = {'host': [1, 2], 'gpu': weights}
"""


@pytest.fixture
def kernel(start_kernel, tmp_path_factory, machine):
    kernel = start_kernel(env=machines.environment(machine, tmp_path_factory, "cupy"))
    kernel.run(f"%config NbCancel.grace = 0\n{USE_DRIVER}{ARRAYS}")
    return kernel


def force(kernel, stuck):
    cell = kernel.attempt(f"import nbcancel\nwith nbcancel.timeout(0.5): {stuck}")
    assert cell.ename == "DeadlineExceeded"
    return cell.stderr


@pytest.mark.parametrize("way", ["reset", "force"])
def test_they_come_back_on_the_gpu_when_they_are_used(kernel, way):
    said = (
        kernel.run("%reset_devices --deep").text if way == "reset" else force(kernel, FREES_THE_GIL)
    )
    assert "Not kept" not in said
    assert kernel.value("view.fetch().tolist(), driver.is_started()") == ([[1, 2], [4, 5]], False)
    assert kernel.value("type(view) is cupy.ndarray, box['gpu'] is alias is weights") == (
        True,
        True,
    )
    assert kernel.value("view.data.ptr - weights.data.ptr, view.get().tolist()") == (
        8,
        [[1, 2], [4, 5]],
    )


@pytest.mark.parametrize("ruin", ["sticky error", "endless kernel", "crash"])
def test_where_they_cannot_be_read_they_are_named_and_the_rest_is_kept(kernel, ruin):
    if ruin == "sticky error":
        kernel.attempt("driver.fail()")
        said, why = kernel.run(DEEP_RESET).text, "CUDA has failed"
    elif ruin == "endless kernel":
        said, why = (
            force(kernel, "driver.launch_endless(); driver.wait()"),
            "the GPU's work did not",
        )
    else:
        said, why = crash(kernel).evalue, "GPU memory cannot be read"
    assert f"weights, alias, view (on a GPU, and {why}" in said
    assert f"box (parts of it were on a GPU, and {why}" in said
    assert kernel.value("box['host'], 'view' in dir()") == ([1, 2], False)
    assert kernel.attempt("box['gpu'] + 1").ename == "DeviceLost"
    assert kernel.value("cupy.asarray(numpy.ones(2)).get().tolist()") == [1, 1]


def test_each_block_of_memory_is_stored_once(kernel):
    kernel.run(
        "import glob, os; large = cupy.asarray(numpy.arange(4e6))\n"
        "halves = [large[::2], large[1::2]]; state = {'all': large, 'first': halves[0]}"
    )
    kernel.run(DEEP_RESET)
    sizes = "map(os.path.getsize, filter(os.path.isfile, glob.glob('/proc/self/fd/*')))"
    assert 32e6 <= kernel.value(f"sum({sizes})") < 1.1 * 32e6
    assert kernel.value("float(halves[1].get()[-1])") == 4e6 - 1
