"""Frameworks on a real GPU, through each kind of reset, in plain cells and in a worker."""

import ast
import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from nbcancel._util import memory
from nbcancel.devices import gpus
from tests.gpus import machines
from tests.gpus.notebooks import NOTEBOOKS, Notebook
from tests.gpus.stand_in import USE_DRIVER
from tests.harness.kernel import Kernel
from tests.harness.shared import shared_kernel
from tests.harness.stuck import crash

pytestmark = pytest.mark.gpu

DEEP_RESET = "%reset_devices --deep --yes"
BESIDE = "plain = [1, 2]; box = {'host': [3, 4], 'gpu': fixed}"


@dataclass
class Place:
    """Runs a notebook's code in plain cells, or under the magic that is its ``prefix``."""

    kernel: Kernel
    notebook: Notebook
    prefix: str = ""

    def run(self, code):
        return self.kernel.run(self.prefix + code)

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").stdout)

    def train_until_half_way(self):
        """Returns what the rest of the training gives when nothing comes between."""
        self.run(f"{self.notebook.make}\ntrain(); train()")
        rest = self.value("train(), train()")
        self.run(f"{self.notebook.make}\ntrain(); train()\n{BESIDE}")
        assert rest[0] != rest[1]
        assert self.value(self.notebook.is_on_gpu)
        return rest

    def check_that_it_goes_on(self, rest):
        assert self.value(self.notebook.is_on_gpu)
        assert self.value("train(), train()") == rest
        assert self.value(f"{self.notebook.shares}, box['gpu'] is fixed") == (True, True)


@pytest.fixture(scope="module", params=NOTEBOOKS)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def kernel(library, tmp_path_factory):
    environment = machines.environment("gpu", tmp_path_factory, library)
    with shared_kernel(tmp_path_factory, env=environment) as kernel:
        kernel.run("%config NbCancel.grace = 0.5")
        yield kernel


@pytest.fixture
def plain(kernel, library):
    kernel.run(f"%reset -f\n{USE_DRIVER}import nbcancel")
    return Place(kernel, NOTEBOOKS[library])


@pytest.fixture
def worker(plain):
    yield Place(plain.kernel, plain.notebook, "%%step --device gpu:0\n")
    plain.kernel.run("%reset -f\n%reset_devices")


def is_named(name, report):
    return re.search(rf"(?m)^(?!Saved).*\b{name}\b.*GPU", report) is not None


def test_a_model_comes_back_whole_from_a_deep_reset_when_it_is_used(plain):
    gpu, rest = machines.first_gpu(), plain.train_until_half_way()
    used = gpus.used_bytes(gpu)
    assert not is_named("weights", plain.run(DEEP_RESET).text)
    assert plain.value("plain, driver.is_started()") == ([1, 2], False)
    assert gpus.used_bytes(gpu) < used
    assert plain.value("fixed.fetch().tolist(), driver.is_started()") == ([0, 1, 2, 3], False)
    plain.check_that_it_goes_on(rest)


def test_a_force_keeps_the_values_of_a_gpu_that_answers(plain):
    rest = plain.train_until_half_way()
    stuck = "__import__('hashlib').pbkdf2_hmac('sha1', b'a', b'b', 2**31 - 1)"
    assert plain.kernel.attempt(f"%%timeout 0.5\n{stuck}").ename == "DeadlineExceeded"
    plain.check_that_it_goes_on(rest)


@pytest.mark.parametrize("ruin", ["sticky error", "endless kernel", "endless with the GIL held"])
def test_a_ruined_gpu_costs_only_its_own_values_and_those_are_named(plain, ruin):
    plain.run(f"{plain.notebook.make}\ntrain()\n{BESIDE}")
    if ruin == "sticky error":
        assert "%reset_devices --deep" in plain.kernel.attempt("driver.fail()").stderr
        report = plain.run(DEEP_RESET).text
    else:  # with the GIL held it is the snapshot that packs, and it must not touch the GPU
        stuck = f"driver.launch_endless(); driver.wait(holds_gil={'GIL' in ruin})"
        cell = plain.kernel.attempt(f"%%timeout 2\n{stuck}")
        assert cell.ename == "DeadlineExceeded"
        report = cell.stderr
    assert [name for name in ("fixed", "weights", "box") if not is_named(name, report)] == []
    assert plain.value("plain, box['host']") == ([1, 2], [3, 4])
    assert plain.run(f"{plain.notebook.make}\ntrain()").result


def test_residents_survive_a_plain_reset(worker):
    rest = worker.train_until_half_way()
    pid = worker.value("__import__('os').getpid()")
    worker.kernel.run("%reset_devices")
    assert worker.value(f"__import__('os').getpid() == {pid}, driver.is_started()") == (
        False,
        False,
    )
    assert worker.kernel.value("fixed.fetch().tolist()") == [0, 1, 2, 3]
    worker.check_that_it_goes_on(rest)


@pytest.mark.parametrize("ruin", ["driver.fail()", "driver.launch_endless()"])
def test_a_plain_reset_names_the_residents_of_a_ruined_gpu(worker, ruin):
    worker.run(f"{worker.notebook.make}\ntrain()\n{BESIDE}")
    worker.kernel.attempt(worker.prefix + ruin)
    assert re.search(r"(?i)lost.*\bfixed\b", worker.kernel.run("%reset_devices").text)
    assert worker.kernel.value("plain, box['host']") == ([1, 2], [3, 4])
    assert worker.run(f"{worker.notebook.make}\ntrain()").result


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("torch", "import torch; torch.cuda.is_available()"),
        ("torch", "import torch; torch.ones(1, requires_grad=True).sum().backward()"),
        ("tensorflow", "import tensorflow as tf; tf.config.list_physical_devices('GPU')"),
        ("cupy", "import cupy; cupy.cuda.runtime.getDeviceCount()"),
    ],
    ids=["is_available", "backward on the CPU", "list_physical_devices", "getDeviceCount"],
)
def test_a_gpu_can_be_used_after_a_crash_that_followed_a_mere_question(
    start_kernel, tmp_path_factory, name, code
):
    kernel = start_kernel(env=machines.environment("gpu", tmp_path_factory, name))
    kernel.run(code)
    crash(kernel)
    assert kernel.run(f"{NOTEBOOKS[name].make}\ntrain()").result
    assert kernel.value(NOTEBOOKS[name].is_on_gpu)


def host_bytes(pid):
    """What the process has in memory, with the files that it keeps there."""
    total = memory.resident(pid)
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_blocks * 512 * str(link.readlink()).startswith("/memfd:")
    return total


def test_archiving_a_model_with_its_optimiser_takes_one_copy(start_kernel, tmp_path_factory):
    kernel = start_kernel(env=machines.environment("gpu", tmp_path_factory, "torch"))
    kernel.run("""
import torch
model = torch.nn.Linear(5000, 2500, bias=False, device='cuda')
optimizer, weights = torch.optim.Adam(model.parameters()), model.state_dict()
model(torch.ones(5000, device='cuda')).sum().backward()
optimizer.step()
total = model.weight.sum().item()
""")
    size, pid = 4 * 50 * 10**6, kernel.process().pid  # weights, gradients and Adam's two
    seen, cell = [host_bytes(pid)], kernel.start(DEEP_RESET)
    kernel.wait_until(lambda: seen.append(host_bytes(pid)) or cell.ended)
    assert max(seen) - seen[0] < 1.2 * size
    assert kernel.value("model.weight.sum().item() == total, len(optimizer.state)") == (True, 1)
