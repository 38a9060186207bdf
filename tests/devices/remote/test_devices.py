"""What only a cluster has: numbered devices, other clients, and connecting."""

import concurrent.futures
import os
import re
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import nbcancel
from nbcancel._util import Recovery
from tests.devices import work
from tests.devices.support import pid_in, run_script, status
from tests.harness.docs import examples
from tests.harness.kernel import Kernel
from tests.harness.waiting import is_alive, wait_until, wait_until_gone
from tests.variables.handles import test_saved

CELL, SCRIPT = examples("cluster.md")


def test_steps_and_maps_run_under_the_dask_workers_from_first_use(cluster, remote, tmp_path):
    assert {"cluster", "cluster:0", "cluster:1"} <= {device.name for device in remote.devices}
    assert cluster.contexts() == []
    for number in (0, 1):
        assert cluster.worker_above(remote.run(os.getpid, device=f"cluster:{number}")) == number
    meetings = [(tmp_path / "a", tmp_path / "b"), (tmp_path / "b", tmp_path / "a")]
    pids = remote.map(lambda files: work.gate(*files), meetings, device="cluster")
    assert sorted(map(cluster.worker_above, pids)) == [0, 1]
    with pytest.raises(ValueError, match=r"unknown device 'cluster:2'.*cluster:1"):
        remote.run(int, device="cluster:2")
    assert sorted(remote.reset_devices("cluster").devices) == ["cluster", "cluster:0", "cluster:1"]
    assert not any(map(is_alive, pids))


def test_a_remote_resident_comes_through_a_reset_and_a_full_reset(cluster, start_kernel):
    kernel, connect = start_kernel(), f"%devices connect {cluster.address}"
    kernel.run(f"{test_saved.SETUP}\ndel session\n{connect}")
    kernel.run("%%step --device cluster:1\na = Held(); a.step()")
    assert "next used: a." in kernel.run("%reset_devices cluster").stdout
    assert kernel.run("%%step\na.count").result == "1"
    assert kernel.run("%%step --device cluster\na.step()").result == "2"
    kernel.run("%reset_devices --deep", allow_stdin=False)
    assert "cluster:1 is not connected: connect it again" in kernel.attempt("%%step\na").evalue
    kernel.run(connect)
    assert kernel.run("%%step --device cluster\na.step()").result == "3"
    kernel.run("%devices disconnect cluster")


def test_nothing_but_dask_listens_on_a_port(relay_process, cluster, remote):
    remote.run(int, device="cluster")
    for pid in (*cluster.contexts(), *(child.pid for child in psutil.Process().children())):
        listens = any(link.status == "LISTEN" for link in psutil.Process(pid).net_connections())
        assert listens == (pid in [process.pid for process in cluster._processes])


def test_a_force_spares_the_dask_worker_and_other_clients(cluster, remote, tmp_path):
    from distributed import Client

    with Client(cluster.address, set_as_default=False) as client, nbcancel.Session() as other:
        other.connect(client)
        plain = [client.submit(work.gate, tmp_path / str(n), tmp_path / "go") for n in range(2)]
        theirs = other.submit(work.gate, tmp_path / "theirs", tmp_path / "go", device="cluster:0")
        handle = other.run(work.Resident, device="cluster:0")
        mine = remote.submit(work.hold_gil, tmp_path / "mine", device="cluster:0")
        pid, their_pid = pid_in(tmp_path / "mine"), pid_in(tmp_path / "theirs")
        assert status(remote, "cluster:0").pids == (pid,)
        assert status(remote, "cluster:0").residents == ()
        remote.cancel_all(force=True)
        wait_until(mine.cancelled)
        assert not psutil.pid_exists(pid)
        remote.reset_devices("cluster")
        remote.close()
        (tmp_path / "go").touch()
        assert theirs.result() == their_pid
        assert other.run(next, handle, device="cluster:0") == 0
        assert set(client.gather(plain)) <= {worker.pid for worker in cluster.workers}


def test_a_step_finds_a_file_that_the_client_uploaded(cluster, session, tmp_path):
    from distributed import Client

    with Client(cluster.address, set_as_default=False) as client:
        session.connect(client)
        session.run(int, device="cluster:0")
        (tmp_path / "uploaded.py").write_text("VALUE = 4")
        client.upload_file(str(tmp_path / "uploaded.py"), load=False)
        assert session.run(eval, "__import__('uploaded').VALUE", device="cluster:0") == 4


def test_a_client_goes_on_after_its_device_is_disconnected(cluster, session):
    from distributed import Client

    with Client(cluster.address, set_as_default=False) as client:
        session.connect(client)
        session.run(int, device="cluster:0")
        session.disconnect("cluster")
        assert cluster.contexts() == []
        assert client.submit(abs, -1).result() == 1


def test_a_worker_takes_only_what_was_changed_or_is_shared(cluster, session, monkeypatch, tmp_path):
    def look():
        import my_module

        names = "BEFORE_CONNECT", "AFTER_CONNECT"
        return *map(os.environ.get, names), os.getcwd(), my_module.VALUE

    monkeypatch.setenv("BEFORE_CONNECT", "a secret")
    session.connect(cluster.address)
    session.run(int, device="cluster")
    (tmp_path / "my_module.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AFTER_CONNECT", "1")
    connection, sent = session.find_device("cluster").cluster.connection, []
    plain_send = connection.send
    monkeypatch.setattr(connection, "send", lambda *item: (sent.append(item), plain_send(*item)))
    assert session.run(look, device="cluster") == (None, "1", str(tmp_path), 3)
    assert "AFTER_CONNECT" in str(sent) and "a secret" not in str(sent)
    monkeypatch.delenv("AFTER_CONNECT")
    assert session.run(look, device="cluster")[1] is None


def test_a_big_value_only_passes_through_the_cluster(cluster, remote):
    def peaks():
        files = [f"/proc/{p.pid}/status" for p in (cluster.scheduler, cluster.workers[0])]
        return np.array([int(Path(f).read_text().split("VmHWM:")[1].split()[0]) for f in files])

    remote.run(int, device="cluster:0")
    before, array = peaks(), np.arange(15_000_000)
    assert np.array_equal(remote.run(np.negative, array, device="cluster:0"), -array)
    assert max(peaks() - before) * 1024 < array.nbytes / 2


def test_broken_connections_lose_and_repeat_nothing(cluster, remote, capsys):
    from distributed import Client

    def break_connections(dask_scheduler):
        (plugin,) = (p for name, p in dask_scheduler.plugins.items() if name.startswith("nbcancel"))
        for lease in plugin.leases.values():
            lease.stream.detach()

    def echo(array):
        for number in range(300):
            print(number)
        return array

    array = np.arange(3_000_000)
    with Client(cluster.address, set_as_default=False) as client:
        steps = [remote.submit(echo, array, device="cluster") for _ in range(2)]
        breaks = 0
        while not all(step.done() for step in steps):
            client.run_on_scheduler(break_connections)
            breaks += 1
            concurrent.futures.wait(steps, 0.15 + 0.02 * breaks)
    assert breaks > 1 and all(np.array_equal(step.result(), array) for step in steps)
    assert sorted(capsys.readouterr().out) == sorted(2 * "".join(f"{n}\n" for n in range(300)))


def test_a_dead_relay_fails_the_step_and_the_next_one_clears_up(
    relay_process, cluster, remote, tmp_path
):
    step = remote.submit(work.block_in_c, tmp_path / "started", device="cluster")
    pid = pid_in(tmp_path / "started")
    remote.find_device("cluster").cluster.connection._relay.kill()
    with pytest.raises(nbcancel.DeviceLost, match="process that talks to the cluster ended"):
        step.result()
    assert remote.map(abs, [-1], device="cluster") == [1]
    assert not is_alive(pid)


def test_a_script_that_exits_frees_its_context_and_its_forks_have_their_own(cluster, tmp_path):
    out = run_script(
        tmp_path,
        f"""
        import nbcancel, os
        session = nbcancel.Session()
        session.connect({cluster.address!r}, keep_alive=0)
        pid = session.run(os.getpid, device="cluster")
        if os.fork() == 0:
            print(session.run(os.getpid, device="cluster") != pid)
            session.close()
            os._exit(0)
        os.wait()
        print(session.run(os.getpid, device="cluster") == pid)
        session.submit(sum, range(10**12), device="cluster")
        """,
    )
    assert out == "True\nTrue\n"
    assert cluster.contexts() == []


def test_a_rollback_loses_the_steps_frees_them_and_connects_again(cluster, kernel):
    kernel.run(f"%devices connect {cluster.address}")
    kernel.run(
        "import nbcancel, os; session = nbcancel.get_session()\n"
        "pid = session.submit(os.getpid, device='cluster').result()\n"
        "step = session.submit(__import__('time').sleep, 600, device='cluster')"
    )
    cell = kernel.start_stuck("sum(range(10**12))", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    cell.wait()
    assert "a cell crashed or was forced to stop" in kernel.attempt("step.result()").evalue
    wait_until_gone(kernel.value("pid"))
    assert kernel.run("%%step --device cluster:1\n6 * 7").result == "42"
    kernel.run("%unload_ext nbcancel")


def test_a_restart_disconnects_and_a_rollback_does_not(cluster, remote):
    remote.run(int, device="cluster")
    named = remote.find_device("cluster").cluster
    named.before_recovery(Recovery(restarts=False))
    assert status(remote, "cluster").state == "ready"
    named.before_recovery(Recovery(restarts=True))
    assert cluster.contexts() == [] and "cluster" not in [each.name for each in remote.devices]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (("nowhere",), ValueError, "cannot read the address"),
        (("",), ValueError, "cannot read the address"),
        (("tcp://127.0.0.1:99999",), ValueError, "cannot read the address"),
        (("tcp://127.0.0.1:1/x",), ValueError, "cannot read the address"),
        (("http://127.0.0.1:1/status",), ValueError, "dashboard"),
        (("pigeon://127.0.0.1:1",), ValueError, "no protocol 'pigeon'"),
        ((None,), TypeError, "an address or a running Dask Client"),
        (("127.0.0.1:1", "gpu"), ValueError, "kept for this machine"),
        (("127.0.0.1:1", "a:1"), ValueError, "cannot name a device"),
        (("127.0.0.1:1", "cluster", "soon"), ValueError, "cannot read the duration"),
    ],
)
def test_bad_arguments_are_named(session, arguments, error, cause):
    with pytest.raises(error, match=cause) as caught:
        session.connect(*arguments)
    assert "\n" not in str(caught.value)


def test_without_dask_the_extra_is_named(session, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match="pip install distributed"):
        session.connect("127.0.0.1:1")


def test_a_failed_connect_names_the_cause_and_keeps_the_old_cluster(cluster, remote):
    def attempt(cause, address):
        try:
            remote.connect(address)
        except (ConnectionError, RuntimeError) as error:
            errors[cause] = str(error)

    pid, errors = remote.run(os.getpid, device="cluster"), {}
    worker = remote.find_device("cluster:0").site.address
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        causes = {
            "refused": f"127.0.0.1:{closed.getsockname()[1]}",
            "timed out": f"127.0.0.1:{silent.getsockname()[1]}",
            "is it a Dask worker": worker,
            "TLS needs certificates": cluster.address.replace("tcp", "tls"),
        }
        threads = [threading.Thread(target=attempt, args=item) for item in causes.items()]
        for thread in threads:
            thread.start()
        with pytest.raises(nbcancel.DeadlineExceeded):
            remote.run(remote.connect, causes["timed out"], timeout=0.2)
        for thread in threads:
            thread.join()
    assert all(cause in errors[cause] for cause in causes), errors
    assert remote.run(os.getpid, device="cluster") == pid


def test_the_script_of_the_remote_page_runs(tmp_path):
    pytest.importorskip("distributed")
    assert run_script(tmp_path, SCRIPT) == "[3, 2, 1]\n"


class TestInANotebook:
    @pytest.fixture(scope="class")
    @staticmethod
    def connected(module_cluster, tmp_path_factory):
        """A kernel, and the cell that connected it."""
        with Kernel(tmp_path_factory.mktemp("lab")) as kernel:
            line = f"%devices connect {module_cluster.address} --name lab --keep-alive 2 min"
            yield kernel, kernel.run(line)
            kernel.run("%devices disconnect lab")  # or its contexts would wait out the keep-alive
        assert module_cluster.contexts() == []

    @pytest.fixture
    def lab(self, connected):
        """That kernel, with the generator ``rows`` in the worker of ``lab:1``."""
        code = "import os\nrows = (n for n in range(9)); home = os.getpid()"
        connected[0].run(f"%%step --device lab:1\n{code}")
        return connected[0]

    def test_the_magic_connects_without_importing_dask(self, module_cluster, connected):
        kernel, cell = connected
        about = "2 Dask workers, keep-alive 2 min"
        assert cell.stdout == f"Connected lab to {module_cluster.address}: {about}.\n"
        assert not kernel.value("'distributed' in __import__('sys').modules")

    def test_a_cell_goes_to_the_worker_that_holds_its_resident(self, module_cluster, lab):
        assert module_cluster.worker_above(lab.value("home")) == 1
        assert re.search(r"lab:1 +ready .* MB .*rows", lab.run("%devices").stdout)
        assert lab.run("%%step --device lab\nnext(rows), os.getpid() == home").result == "(0, True)"

    def test_only_a_resident_with_data_can_be_used_on_another_device(self, lab):
        lab.run("%%step --device lab:1\nimport jax.numpy as jnp\nweights = jnp.arange(4)")
        assert "Handle" in lab.run("weights").result
        for device in ("lab:0", "cpu"):
            cell = lab.run(f"%%step --device {device}\nint(weights.sum()), os.getpid() != home")
            assert cell.result == "(6, True)"
        assert "rows" in lab.attempt("%%step --device lab:0\nnext(rows)").evalue

    def test_the_pages_cell_runs_and_handles_tell_of_a_disconnect(self, module_cluster, lab):
        before = set(module_cluster.contexts())
        lab.run(f"%devices connect {module_cluster.address}")
        lab.run(f"{CELL}\nrows = (n for n in range(9))")
        assert lab.value("host") == socket.gethostname()
        theirs = lab.value("__import__('nbcancel').get_session().run(os.getpid, device='cluster')")
        assert theirs not in before and is_alive(theirs)
        assert lab.run("%devices disconnect cluster").stdout == "Disconnected cluster.\n"
        assert not is_alive(theirs) and "cluster" not in lab.run("%devices").stdout
        assert "cluster was disconnected" in lab.attempt("rows.fetch()").evalue

    def test_the_panel_shows_and_cancels_a_remote_step(self, lab):
        lab.run("%steps")
        cell = lab.run("%%step --device lab --background\nprint('began')\nwhile True: pass")
        cell.wait_for("began")
        lab.wait_for_widgets(r"running cell \[\d+\] print.* lab .*line 3 while True: pass")
        lab.click("Cancel", of="Stop " + re.search(r"Cell \[\d+\]", cell.stdout)[0].lower())
        cell.wait_for("stopped")

    def test_a_bad_line_of_the_magic_is_named(self, module_cluster, lab):
        for line, cause in {
            "connect": "ADDRESS",
            "connect nowhere": "cannot read the address",
            f"connect {module_cluster.address} --keep-alive -1s": "negative",
            f"connect {module_cluster.address} --name cpu": "kept for this machine",
            "disconnect other": "no cluster is connected as 'other'",
            "attach": "usage: %devices [connect ADDRESS",
        }.items():
            cell = lab.attempt(f"%devices {line}")
            assert cell.ename == "UsageError" and cause in cell.stderr
