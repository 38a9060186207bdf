"""Stop in a kernel that has a SIGINT handler of its own, arranged as in spyder-kernels."""

import pytest

from tests.harness.shared import shared_kernel
from tests.harness.stuck import HOLDS_THE_GIL

HOST = """
import signal
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell

class Shell(ZMQInteractiveShell):
    _request_pdb_stop = paused = False
    def spyderkernel_sigint_handler(self, number, frame):
        self.paused, self._request_pdb_stop = self._request_pdb_stop, False

class Host(IPythonKernel):
    shell_class = Shell
    def __init__(self, **options):
        super().__init__(**options)
        self.calls, self.namespace_view_settings = [], {}
        listen = lambda comm, message: comm.on_msg(self.calls.append)
        self.comm_manager.register_target('spyder_api', listen)
    def pre_handler_hook(self): pass
    def post_handler_hook(self):
        signal.signal(signal.SIGINT, self.shell.spyderkernel_sigint_handler)
"""
SPIN = "print('began', flush=True)\nwhile not calls: pass"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    (folder / "host.py").write_text(HOST)
    launcher = ["sh", "-c", f'PYTHONPATH="{folder}:$PYTHONPATH" exec "$@"', "sh"]
    arguments = ["--IPKernelApp.kernel_class=host.Host"]
    with shared_kernel(tmp_path_factory, launcher=launcher, arguments=arguments) as kernel:
        kernel.run("import os, signal; shell = get_ipython()")
        yield kernel


def test_the_first_stop_cancels(kernel):
    cell = kernel.start(f"calls = []\n{SPIN}", stop_on_error=False).wait_for("began")
    kernel.stop()
    assert cell.wait().ename == "Cancelled"


def test_the_cells_own_handler_keeps_its_turn(kernel):
    own = "calls = []; signal.signal(signal.SIGINT, lambda *_: calls.append(1))"
    cell = kernel.start(f"{own}\n{SPIN}\nprint(calls)", stop_on_error=False).wait_for("began")
    kernel.stop()
    assert cell.wait().stdout == "began\n[1]\n"


def test_spyders_debugger_can_still_pause_a_cell(kernel):
    code = """assert shell.spyderkernel_sigint_handler == signal.getsignal(signal.SIGINT)
shell._request_pdb_stop = True
os.kill(os.getpid(), signal.SIGINT)
while not shell.paused: pass"""
    kernel.run(code)


def send(channel, kernel, kind, **content):
    channel.send(kernel.client.session.msg(kind, {"comm_id": "spyders", **content}))


def test_spyders_stop_is_a_message_which_forces_with_the_gil_held(kernel):
    call = {"spyder_msg_type": "remote_call", "content": {"call_name": "raise_interrupt_signal"}}
    cell = kernel.start_stuck(HOLDS_THE_GIL, stop_on_error=False)
    send(kernel.client.control_channel, kernel, "comm_msg", data=call)
    cell.wait_for_advice("press Stop again")
    send(kernel.client.control_channel, kernel, "comm_msg", data=call)
    assert "as they were before it" in cell.wait().stdout


def test_the_front_ends_comm_and_its_view_outlast_a_restart(kernel):
    send(kernel.client.shell_channel, kernel, "comm_open", target_name="spyder_api", data={})
    kernel.run("get_ipython().kernel.namespace_view_settings = {'minmax': True}")
    assert "set up by way of spyder_api" in kernel.run("%reset_devices --deep --yes").text
    send(kernel.client.shell_channel, kernel, "comm_msg", data={})
    seen = kernel.value("len(shell.kernel.calls), shell.kernel.namespace_view_settings")
    assert seen == (1, {"minmax": True})
