"""What follows from asking the driver. Tests run on the stand-in, and on a GPU if there is one."""

import subprocess
import sys
import textwrap

import pytest

from tests.gpus import machines
from tests.gpus.stand_in import USE_DRIVER
from tests.harness.kernel import kernel_environment
from tests.harness.shared import shared_kernel
from tests.harness.stuck import crash, force

PRELUDE = f"""{USE_DRIVER}
import ctypes, os, threading
from nbcancel.adapters import cuda
from nbcancel.adapters.runtimes import live_runtimes
"""


@pytest.fixture
def run(machine, tmp_path_factory):
    """Runs a script that must succeed."""
    environment = kernel_environment(**machines.environment(machine, tmp_path_factory))

    def run(code):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        subprocess.run(command, env=environment, check=True, timeout=100)

    return run


def test_asking_loads_nothing_starts_nothing_and_makes_no_context(run):
    run("""
        def ask():
            return live_runtimes(), cuda.trouble(60), cuda.sticky_error()

        assert ask() == ([], "", "") and not driver.is_loaded()
        ctypes.CDLL("libcuda.so.1")
        assert ask() == ([], "", "") and not driver.is_started()
        driver.start()
        assert ask() == (["CUDA"], "", "") and driver.contexts() == []
    """)


def test_a_fork_knows_that_cuda_was_started_and_cannot_use_it(run):
    run("""
        driver.use()
        if not os.fork():
            assert ctypes.CDLL("libcuda.so.1").cuInit(0) != 0
            assert live_runtimes() == ["CUDA"] and cuda.sticky_error() == ""
            assert cuda.trouble(60) == "only the process that started CUDA can read that"
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_work_is_waited_for_up_to_the_limit_and_by_one_thread(run):
    run("""
        driver.launch_for_a_second()
        assert cuda.trouble(60) == ""
        driver.launch_endless()
        for _ in range(3):
            assert cuda.trouble(0.05) == "the GPU's work did not end within 50 ms"
        assert cuda.sticky_error() == ""
        assert threading.active_count() == 2
        os._exit(0)
    """)


def test_a_sticky_error_is_named(run):
    run("""
        import contextlib
        with contextlib.suppress(RuntimeError):
            driver.fail()
        assert (name := cuda.sticky_error()).startswith("CUDA_ERROR_")
        assert cuda.trouble(60) == f"CUDA has failed with {name}"
        assert live_runtimes() == ["CUDA"]
    """)


def test_every_gpu_is_asked_and_cupy_is_not_named_twice(tmp_path_factory):
    code = """
        import contextlib, cupy
        assert live_runtimes() == []
        with contextlib.suppress(RuntimeError):
            driver.fail(1)
        assert cuda.trouble(60) == "CUDA has failed with CUDA_ERROR_LAUNCH_FAILED"
        assert live_runtimes() == ["CuPy"] and driver.contexts() == [1]
    """
    environment = machines.environment("stand-in", tmp_path_factory, stand_in_gpus="gg")
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    subprocess.run(command, env=kernel_environment(**environment), check=True)


@pytest.mark.parametrize("recover", [force, crash])
def test_there_is_no_rollback_into_a_fork_that_cannot_use_cuda(cuda_kernel, recover):
    cuda_kernel.run("kept = [1]; driver.start()")
    cell = recover(cuda_kernel)
    assert "this notebook uses CUDA" in cell.stdout + cell.evalue
    assert cuda_kernel.value("kept, driver.is_started(), driver.use()") == ([1], False, None)


def test_a_cell_that_starts_cuda_itself_is_rolled_back(cuda_kernel):
    cuda_kernel.run("rows = iter(n for n in range(3))")
    assert (
        "as they were before it"
        in force(cuda_kernel, "driver.launch_endless()", "driver.wait()").stdout
    )
    assert cuda_kernel.value("next(rows), driver.use(), driver.wait()") == (0, None, None)


def test_loading_after_cuda_has_started_leaves_the_kernel_where_it_is(
    start_kernel, machine, tmp_path_factory
):
    kernel = start_kernel(load=False, env=machines.environment(machine, tmp_path_factory))
    kernel.run(f"{USE_DRIVER}driver.start()")
    assert "loaded while CUDA was in use" in kernel.run("%load_ext nbcancel").text
    kernel.run("driver.use()")


class TestInOneKernel:
    @pytest.fixture(scope="class", params=machines.BOTH)
    @classmethod
    def kernel(cls, request, tmp_path_factory):
        environment = machines.environment(request.param, tmp_path_factory)
        with shared_kernel(tmp_path_factory, env=environment) as kernel:
            kernel.run(f"{USE_DRIVER}import nbcancel; session = nbcancel.get_session()")
            yield kernel

    def test_the_fork_server_leaves_out_a_package_that_starts_cuda(self, kernel):
        kernel.run("""
import time
session.run(exec, "import starts_cuda, tqdm", {}, device="gpu:0")
launcher = session.find_device("gpu:0").launcher
while "starts_cuda" not in launcher.reported or launcher.is_importing:
    time.sleep(0.01)
""")
        assert (
            kernel.attempt("%%step --device gpu:0\n__import__('os')._exit(1)").ename == "DeviceLost"
        )
        cell = kernel.run(
            "%%step --device gpu:0\ndriver.use()\n"
            "[name in __import__('sys').modules for name in ('tqdm', 'starts_cuda')]"
        )
        assert cell.result == "[True, False]"

    @pytest.mark.parametrize(
        "code", ["%%step --device gpu:0\ndriver.fail()", "session.run(driver.fail, device='gpu:0')"]
    )
    def test_a_sticky_error_in_a_worker_points_to_the_plain_reset(self, kernel, code):
        ordinary = kernel.attempt(
            "%%step --device gpu:0\ndriver.use(); raise RuntimeError('CUDA error')"
        )
        assert "nbcancel:" not in ordinary.traceback + ordinary.text
        cell = kernel.attempt(code)
        assert cell.traceback.count("nbcancel: CUDA cannot go on in this worker (CUDA_ERROR_") == 1
        assert "%reset_devices or" in cell.traceback
        assert "--deep" not in cell.traceback + cell.text
        kernel.run("%reset_devices")
        kernel.run("%%step --device gpu:0\ndriver.use(); driver.wait()")


def test_a_sticky_error_in_the_kernel_points_to_the_deep_reset(cuda_kernel):
    assert cuda_kernel.attempt("driver.use(); raise RuntimeError('CUDA error')").text == ""
    (line,) = cuda_kernel.attempt("kept = [1]; driver.fail()").stderr.splitlines()
    assert line.startswith("nbcancel: CUDA cannot go on in this kernel (CUDA_ERROR_")
    assert "%reset_devices --deep" in line
    assert cuda_kernel.run("kept.append(2)").text == ""
    assert "CUDA will start afresh" in cuda_kernel.run("%reset_devices --deep --yes").text
    assert cuda_kernel.value("kept, driver.use(), driver.wait()") == ([1, 2], None, None)
    assert cuda_kernel.attempt("driver.launch_endless(); 1 / 0").text == ""  # and does not wait
