"""GPU devices. Those marked ``gpu`` need a real one, and skip without."""

import importlib.util
import os
import sys

import pytest

from nbcancel.devices import gpus
from nbcancel.devices.local.local_device import LocalDevice
from tests.devices import work
from tests.devices.support import pid_in, status
from tests.harness.waiting import wait_until

A, B, C = (gpus.Gpu(f"GPU-{name}", "Card", 8 * 10**9) for name in ("aa1", "aa2", "cc3"))
SLICE = gpus.Gpu("MIG-dd4", "Slice", 10**9)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [A, B, C]),
        ("", []),
        ("-1", []),
        ("2, 0", [C, A]),
        ("1,7,0", [B]),
        ("0,0", []),
        ("GPU-c,GPU-aa2", [C, B]),
        ("GPU-aa", []),
        ("MIG-dd4", [SLICE]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, expected):
    assert gpus.visible([A, B, C], [SLICE], setting) == expected


def test_a_hidden_or_missing_gpu_is_explained(session, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [device.name for device in session.devices] == ["kernel", "cpu"]
    with pytest.raises(ValueError, match=r"choose from: kernel, cpu \(no GPU was found; .+\)"):
        session.run(int, device="gpu:0")


def test_a_gpus_workers_see_it_alone_and_run_beside_other_devices(session, monkeypatch, tmp_path):
    """No driver is needed to see what the workers are told."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    session.devices_by_name["gpu:1"] = LocalDevice(session, "gpu:1", B)
    steps = [
        session.submit(work.gate, tmp_path / name[:3], tmp_path / "go", device=name)
        for name in ("cpu", "gpu:1")
    ]
    assert pid_in(tmp_path / "cpu") != pid_in(tmp_path / "gpu")
    (tmp_path / "go").touch()
    on_cpu, _ = (step.result() for step in steps)
    assert session.run(os.getenv, "CUDA_VISIBLE_DEVICES", device="gpu:1") == B.uuid
    assert session.run(os.getenv, "CUDA_VISIBLE_DEVICES", device="cpu") == "0,1"
    handle = session.run(work.Resident, device="gpu:1")
    with pytest.raises(Exception, match="gpu:1"):
        session.run(next, handle, device="cpu")
    assert session.reset_devices("gpu:1").devices == ["gpu:1"]
    assert on_cpu in status(session).pids


# For each library: a start, a check that gives 8, and ways to ruin the device.
LIBRARIES = {
    "torch": {
        "start": "import torch; assert torch.cuda.device_count() == 1",
        "check": "torch.ones(8, device='cuda').sum().item()",
        "assert": "torch.ones(3, device='cuda')[torch.tensor([9], device='cuda')].sum().item()",
        "memory": "while True: hoard.append(torch.empty(1 << 28, device='cuda'))",
        "endless": "torch.cuda._sleep(1 << 62); torch.cuda.synchronize()",
    },
    "jax": {
        "start": "import jax, jax.numpy as jnp; assert len(jax.devices('gpu')) == 1",
        "check": "float(jnp.ones(8).sum())",
        # XLA clamps indices, so JAX has no device-side assert. This traps in its context.
        "assert": (
            "import ctypes; x = jnp.ones(8); cuda = ctypes.CDLL('libcuda.so.1')\n"
            "context, module, kernel = (ctypes.c_void_p() for _ in range(3))\n"
            "cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)\n"
            "cuda.cuCtxSetCurrent(context)\n"
            "ptx = b'.version 6.0\\n.target sm_50\\n.address_size 64\\n'\n"
            "cuda.cuModuleLoadData(ctypes.byref(module), ptx + b'.visible .entry k() { trap; }')\n"
            "cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b'k')\n"
            "cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)\n"
            "cuda.cuCtxSynchronize(); float((x + 1).sum())"
        ),
        "memory": "while True: hoard.append(jnp.ones(1 << 28).block_until_ready())",
        "endless": "jax.lax.while_loop(lambda v: v < 2, jnp.sin, 1.0).block_until_ready()",
    },
    "cupy": {
        "start": "import cupy; assert cupy.cuda.runtime.getDeviceCount() == 1",
        "check": "float(cupy.ones(8).sum())",
        "assert": (
            "cupy.RawKernel('extern \"C\" __global__ void k() { assert(0); }', 'k')((1,), (1,), ())"
            "; cupy.cuda.Device().synchronize()"
        ),
        "memory": "while True: hoard.append(cupy.empty(1 << 30, 'u1'))",
        "endless": (
            "source = 'extern \"C\" __global__ void k(volatile int* p) { while (!*p); }'\n"
            "cupy.RawKernel(source, 'k')((1,), (1,), (cupy.zeros(1, 'i4'),))\n"
            "cupy.cuda.Device().synchronize()"
        ),
    },
}


def execute(code, mode=exec):
    """Runs in the worker, with a namespace that lasts as long as the worker does."""
    return mode(code, vars(work).setdefault("namespace", {"hoard": []}))


@pytest.fixture
def gpu():
    try:
        return gpus.discover()[0]
    except gpus.NoGpus as why:
        pytest.skip(f"there is no GPU: {why}")


@pytest.mark.gpu
@pytest.mark.parametrize("failure", ["assert", "memory", "endless"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_reset_recovers_a_gpu_and_frees_its_memory(gpu, session, tmp_path, library, failure):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    code, idle = LIBRARIES[library], gpus.used_bytes(gpu)

    def check():
        session.run(execute, code["start"], device="gpu:0")
        assert session.run(execute, code["check"], eval, device="gpu:0") == 8

    check()
    assert gpus.used_bytes(gpu) > idle
    if failure == "endless":
        started = tmp_path / "started"
        cell = f"open({str(started)!r}, 'w').close()\n{code[failure]}"
        waiter = session.submit(lambda: session.run(execute, cell, device="gpu:0"))
        wait_until(started.exists)
        with pytest.raises(TimeoutError):
            waiter.result(3)
    else:
        with pytest.raises(Exception, match=r"(?i)cuda|memory|exhausted|SIGABRT"):
            session.run(execute, code[failure], device="gpu:0")
    assert session.reset_devices("gpu:0").problems == []
    assert gpus.used_bytes(gpu) < idle + 50e6
    check()
    assert library not in sys.modules


@pytest.mark.gpu
def test_finding_gpus_does_not_start_cuda(gpu, session):
    import ctypes

    assert status(session, "gpu:0").state == "not started"
    count, not_initialized = ctypes.c_int(), 3
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == not_initialized
