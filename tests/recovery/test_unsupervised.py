"""The path that macOS takes, on Linux with what macOS lacks taken away."""

import os

import pytest

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import FREES_THE_GIL
from tests.harness.unsupervised import Restarts
from tests.harness.waiting import PATIENCE
from tests.sandboxes import launchers, tour

SITE = """
import os, select, selectors, signal, socket, sys
def only_for_the_stand_in(name, waitid=os.waitid):  # of psutil, which needs no /proc on a Mac
    if name == "waitid" and sys._getframe(1).f_globals["__name__"].endswith(".process_table"):
        return waitid
    raise AttributeError(name)
os.__getattr__ = only_for_the_stand_in
selectors.DefaultSelector = selectors.PollSelector
for module, names in {
    os: "fork forkpty memfd_create eventfd pipe2 waitid pidfd_open O_PATH sched_getaffinity",
    select: "epoll EPOLLIN EPOLLOUT",
    signal: "SIGRTMIN SIGRTMAX sigtimedwait sigwaitinfo",
    socket: "SOCK_NONBLOCK",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
"""


@pytest.fixture(scope="module")
def like_macos(tmp_path_factory):
    """The options of such a kernel."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITE)
    path = ":".join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {
        "launcher": launchers.mounting(*launchers.emptied("/proc")),
        "env": {"PYTHONPATH": path},
    }


class TestRestarts(Restarts):
    @pytest.fixture(scope="class", **EACH_IPYKERNEL)
    @classmethod
    def shared(cls, request, tmp_path_factory, like_macos):
        with shared_kernel(tmp_path_factory, request.param, **like_macos) as kernel:
            assert kernel.value("hasattr(os := __import__('os'), 'fork'), os.listdir('/proc')") == (
                False,
                [],
            )
            yield kernel


def test_stop_steps_and_the_panel_work(start_kernel, like_macos):
    tour.take(start_kernel(**like_macos), tour.ALWAYS)


def test_a_timeout_forces_too_and_the_heartbeat_goes_on(start_kernel, like_macos):
    kernel = start_kernel(**like_macos)
    kernel.run("%config NbCancel.grace = 0\nkept = 5")
    cell = kernel.attempt(f"%%timeout 0.5\n{FREES_THE_GIL}")
    assert cell.ename == "DeadlineExceeded"
    assert "Python was restarted" in cell.stdout
    assert kernel.value("kept") == 5
    with kernel.client.connect_hb() as heart:
        heart.send(b"ping")
        assert heart.poll(1000 * PATIENCE) and heart.recv() == b"ping"


def test_a_memory_map_keeps_its_file_or_else_its_data(start_kernel, like_macos):
    kernel = start_kernel(**like_macos)
    kernel.run("""import os, numpy as np
np.save('v.npy', np.ones(50_000)); np.save('next.npy', np.r_[np.ones(49_999), 2])
old = np.load('v.npy', mmap_mode='r'); os.replace('next.npy', 'v.npy')
new = np.load('v.npy', mmap_mode='r')
np.save('f.npy', np.arange(50_000.).reshape(500, 100).T); columns = np.load('f.npy', mmap_mode='r+')
%reset_devices --deep --yes""")
    kernel.run("columns[0, 0] = 99; columns.flush()")
    assert kernel.value("int(old[-1]), int(new[-1]), int(np.load('f.npy')[0, 0])") == (1, 2, 99)
