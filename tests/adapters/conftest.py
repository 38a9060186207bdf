import contextlib

import pytest

from tests.adapters.hosts import KernelHost, ScriptHost
from tests.harness.kernel import Kernel

KERNELS = ["ipykernel6", "ipykernel7"]


@pytest.fixture(scope="module")
def shared_kernels(tmp_path_factory):
    """A module's cases share their kernels, which also shows that no Stop spoils a later one."""
    with contextlib.ExitStack() as stack:
        hosts = {}

        def get(name):
            if name not in hosts:
                folder = tmp_path_factory.mktemp(name)
                with pytest.MonkeyPatch.context() as patch:
                    patch.delenv("NBCANCEL_TEST_TAG", raising=False)
                    kernel = stack.enter_context(Kernel(folder, 6 if name == "ipykernel6" else 7))
                hosts[name] = KernelHost(kernel, "%%step\n" if name == "worker" else "")
            return hosts[name]

        yield get


def _host_fixture(names):
    @pytest.fixture(scope="module", params=names)
    def place(request, shared_kernels):
        """Starts a kernel before the test's own fixtures, which would take it for a leak."""
        return (
            request.param if request.param in ("script", "block") else shared_kernels(request.param)
        )

    return place


any_place = _host_fixture(["script", "block", *KERNELS, "worker"])
kernel_place = _host_fixture(KERNELS)


def _enter(place, tmp_path, monkeypatch):
    if isinstance(place, KernelHost):
        place.enter(tmp_path)
        yield place
    else:
        host = ScriptHost(tmp_path, monkeypatch, in_block=place == "block")
        yield host
        host.close()


@pytest.fixture
def host(any_place, tmp_path, monkeypatch):
    """A script, a ``timeout`` block, each ipykernel, and a worker."""
    yield from _enter(any_place, tmp_path, monkeypatch)


@pytest.fixture
def notebook(kernel_place, tmp_path, monkeypatch):
    yield from _enter(kernel_place, tmp_path, monkeypatch)
