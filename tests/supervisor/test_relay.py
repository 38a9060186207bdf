"""All that a front end does works through the supervisor, as on a stock kernel."""

import os
import time

import psutil
import pytest
import zmq

from tests.harness.shared import EACH_IPYKERNEL, shared_kernel
from tests.harness.stuck import crash
from tests.harness.waiting import PATIENCE


@pytest.fixture(scope="module", **EACH_IPYKERNEL)
def shared(request, tmp_path_factory):
    with shared_kernel(tmp_path_factory, request.param) as kernel:
        yield kernel


def debug(kernel, command, **arguments):
    request = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
    return kernel.ask("debug_request", **request)


def debug_events(cells, name):
    return [e for cell in cells for e in cell.outputs("debug_event") if e["event"] == name]


def test_input_is_answered(shared):
    shared.answers.append("typed")
    assert shared.run("input('well?')").result == "'typed'"


def test_binary_buffers_pass_both_ways(shared):
    shared.run(
        "import comm; echo = comm.create_comm('echo')\n"
        "echo.on_msg(lambda message: echo.send({}, buffers=message['buffers']))"
    )
    buffers = [os.urandom(3_000_000), b"", b"<IDS|MSG>"]
    message = shared.client.session.msg(
        "comm_msg", {"comm_id": shared.value("echo.comm_id"), "data": {}}
    )
    shared.client.session.send(shared.client.shell_channel.socket, message, buffers=buffers)
    (echoed,) = shared.wait_until(lambda: [m for m in shared.strays.messages if m["buffers"]])
    assert list(map(bytes, echoed["buffers"])) == buffers


def test_a_usage_request_is_about_the_kernel(shared):
    assert shared.ask("usage_request")["pid"] == shared.process().pid


def test_the_heartbeat_is_echoed(shared):
    with shared.manager.connect_hb() as heart:
        heart.send(b"beat")
        assert heart.poll(PATIENCE * 1000) and heart.recv() == b"beat"


def test_malformed_messages_harm_nothing(shared):
    for frames in ([b""], [b"<IDS|MSG>"], [b"<IDS|MSG>", b"", b"[", b"1", b"", b"\xff"]):
        shared.client.shell_channel.socket.send_multipart(frames)
    assert shared.value("1 + 1") == 2


def test_a_second_front_end_is_served_and_hears_all(shared):
    other = shared.manager.client(session=shared.client.session.clone())
    other.session.session = "another front end"
    other.start_channels(hb=False)
    try:
        other.wait_for_ready(PATIENCE)
        assert other.execute_interactive("print('from it')", output_hook=bool, timeout=PATIENCE)
        shared.strays.wait_for("from it")
    finally:
        other.stop_channels()


def test_it_listens_on_no_port_that_a_stock_kernel_does_not(shared):
    def ports_of(process):
        return {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}

    assert ports_of(psutil.Process(shared.pid)) == set(shared.manager.ports)
    for_forked_children = shared.value("get_ipython().kernel.iopub_thread._pipe_port")
    assert ports_of(shared.process()) == {for_forked_children}


def test_its_link_has_no_name_that_another_user_could_reach(shared):
    supervisor = psutil.Process(shared.pid)
    names = {each.laddr for each in supervisor.net_connections("unix") if each.laddr}
    assert len(names) == 4 and not any(name.startswith("@") for name in names)
    targets = (os.readlink(entry) for entry in os.scandir(f"/proc/{shared.pid}/fd"))
    sockets = [target for target in targets if "/nbcancel-" in target]
    assert len(sockets) == 4 and all(target.endswith(" (deleted)") for target in sockets)


@pytest.mark.parametrize("ipykernel", [6, 7])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_debugger_stops_at_a_breakpoint(start_kernel, ipykernel, when):
    kernel = start_kernel(ipykernel, load=False)
    prefix = debug(kernel, "debugInfo")["body"]["tmpFilePrefix"]
    if when == "after":
        kernel.run("%load_ext nbcancel")
    assert debug(kernel, "initialize", clientID="test", adapterID="", linesStartAt1=True)["success"]
    assert debug(kernel, "attach")["success"]
    kernel.run("%load_ext nbcancel")
    code = "x = 1\nx += 1\nx"
    path = debug(kernel, "dumpCell", code=code)["body"]["sourcePath"]
    assert path.startswith(prefix)
    debug(kernel, "setBreakpoints", source={"path": path}, breakpoints=[{"line": 2}])
    debug(kernel, "configurationDone")
    cell = kernel.start(code)
    (stopped,) = kernel.wait_until(lambda: debug_events([cell, kernel.strays], "stopped"))
    debug(kernel, "continue", threadId=stopped["body"]["threadId"])
    assert cell.wait().result == "2"


def test_subshells_go_on_across_the_load_and_each_recovery(start_kernel):
    def in_subshell(subshell):
        return kernel.start_in(subshell, "__import__('threading').current_thread().name").wait()

    kernel = start_kernel(load=False)
    subshells = [kernel.ask("create_subshell_request")["subshell_id"]]
    for disturb in ("%load_ext nbcancel", None, "%reset_devices --deep --yes"):
        kernel.run(disturb) if disturb else crash(kernel)
        subshells.append(kernel.ask("create_subshell_request")["subshell_id"])
        assert all(each in in_subshell(each).result for each in subshells)
    kernel.start_stuck("while True: pass")
    assert in_subshell(subshells[0]).status == "ok"


@pytest.mark.parametrize("kind", ["ipc", "curve"])
def test_other_transports_go_on_across_each_recovery(start_kernel, kind, tmp_path_factory):
    ipc = {"transport": "ipc", "ip": str(tmp_path_factory.mktemp("ipc") / "k")}
    kernel = start_kernel(**ipc if kind == "ipc" else {"transport_encryption": "required"})
    kernel.run("kept = 1")
    crash(kernel)
    kernel.run("%reset_devices --deep --yes")
    kernel.answers.append("typed")
    assert kernel.value("kept, input()") == (1, "typed")
    if kind == "curve":
        with (
            zmq.Context() as context,
            context.socket(zmq.SUB) as unencrypted,
            unencrypted.get_monitor_socket(zmq.EVENT_DISCONNECTED) as refused,
        ):
            unencrypted.connect(f"tcp://127.0.0.1:{kernel.manager.iopub_port}")
            assert refused.poll(PATIENCE * 1000)


@pytest.mark.parametrize("reads", [False, True], ids=["stalled", "slow"])
def test_a_front_end_that_falls_behind_fills_no_memory_and_holds_up_no_other(kernel, reads):
    supervisor, most, read_at = psutil.Process(kernel.pid), 0, 0

    def has_ended():
        nonlocal most, read_at
        if reads and time.monotonic() > read_at + 1 and stalled.poll(0):
            read_at = stalled.recv_multipart() and time.monotonic()
        most = max(most, supervisor.memory_info().rss)
        del cell.all_messages[:]
        return cell.ended

    with zmq.Context() as context, context.socket(zmq.SUB) as stalled:
        stalled.rcvhwm, stalled.linger = 1, 0
        stalled.subscribe(b"")
        stalled.connect(f"tcp://127.0.0.1:{kernel.manager.iopub_port}")
        kernel.wait_until(lambda: kernel.run("pass") and stalled.poll(0), "it to subscribe")
        cell = kernel.start("for _ in range(450): display({'image/png': 'x' * 10**6}, raw=True)")
        kernel.wait_until(has_ended)
    assert len(cell.displays) == 450
    assert most < 250e6
