"""A real kernel, and a front end's view of it."""

import ast
import contextlib
import html
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import zmq
from jupyter_client.manager import KernelManager

from tests.harness import ports
from tests.harness.waiting import PATIENCE

# tests/run installs the oldest supported ipykernel here, beside the environment's own.
IPYKERNEL_6 = Path(sys.prefix) / "ipykernel6"


def kernel_environment(ipykernel=7, **extra):
    environment = {**os.environ, "PYDEVD_DISABLE_FILE_VALIDATION": "1", **extra}
    environment.pop("PYTEST_CURRENT_TEST", None)  # ipykernel captures no C output if it is set
    if ipykernel == 6:
        assert IPYKERNEL_6.is_dir(), "ipykernel 6 is missing: tests/run installs it"
        paths = [str(IPYKERNEL_6), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def receive(channel):
    """Its next message. The channels of Colab's jupyter_client can only be awaited."""
    socket = zmq.Socket.shadow(channel.socket.underlying)
    assert socket.poll(1000 * PATIENCE), "no message came"
    return channel.session.recv(socket)[1]


def is_auto_panel(output):
    return output.get("transient", {}).get("display_id", "").startswith("nbcancel-")


class Cell:
    """An execute request, and every message that it caused."""

    def __init__(self, kernel, code, stops_on_error=False):
        self.kernel = kernel
        self.code = code
        self.stops_on_error = stops_on_error
        self.replies = []
        self.messages = []
        #: Also those of the panel, which any cell gets if the machine is slow enough.
        self.all_messages = []

    def outputs(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(out["text"] for out in self.outputs("stream") if out["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def all_displays(self):
        """Also our own, but not their updates."""
        return [each["content"] for each in self.all_messages if each["msg_type"] == "display_data"]

    def _advice(self):
        for message in self.all_messages:
            name = message["content"].get("transient", {}).get("display_id", "")
            if name.startswith("nbcancel-advice"):
                yield name, message["content"]["data"]["text/plain"]

    @property
    def advice(self):
        """What is shown just now, after a Stop that was not enough."""
        return "\n".join(filter(None, dict(self._advice()).values()))

    @property
    def all_advice(self):
        """Also what has gone since."""
        return "\n".join(text for _, text in self._advice() if text)

    def wait_for_advice(self, text="did not stop at once"):
        self.kernel.wait_until(lambda: text in self.all_advice, f"advice with {text!r} in {self}")
        return self

    @property
    def result(self):
        results = self.outputs("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def displays(self):
        return [out["data"] for out in self.outputs("display_data")]

    @property
    def ended(self):
        return bool(self.replies) and {"execution_state": "idle"} in self.outputs("status")

    @property
    def status(self):
        return self.replies[0]["status"]

    @property
    def ename(self):
        return self.replies[0].get("ename")

    @property
    def evalue(self):
        return self.replies[0].get("evalue")

    @property
    def traceback(self):
        lines = [line for error in self.outputs("error") for line in error["traceback"]]
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(lines))

    def wait(self, timeout=PATIENCE):
        self.kernel.wait_until(lambda: self.ended, f"the end of {self}", timeout)
        return self

    def wait_for(self, text):
        self.kernel.wait_until(lambda: text in self.text, f"{text!r} in {self}")
        return self

    def __repr__(self):
        return f"<Cell {self.code!r}>"


class Kernel:
    def __init__(
        self,
        folder,
        ipykernel=7,
        *,
        load=True,
        interrupt_mode="signal",
        arguments=(),
        env=None,
        launcher=(),
        program=(),
        **manager_options,
    ):
        """``launcher`` is a command that executes the kernel's, which is added to it.

        ``program`` is what Python is to run in place of ipykernel's own launcher.
        """
        self.folder = Path(folder)
        self.ipykernel = ipykernel
        self.widgets = {}
        self.answers = []  # for input()
        self.prompts = []
        self.widget_messages = []
        self.all_widget_states = None
        self.strays = Cell(self, "(no cell)")
        self._cells = {}
        self._last_stop = 0.0
        self._may_be_aborting = False
        self._claim, numbers = ports.reserve()
        options = {"ip": "127.0.0.1", "cache_ports": False, **numbers, **manager_options}
        self.manager = KernelManager(**options)
        if program:
            self.manager.kernel_spec.argv[1:] = [*program, "-f", "{connection_file}"]
        self.manager.kernel_spec.argv[:1] = [*launcher, sys.executable]
        self.manager.kernel_spec.interrupt_mode = interrupt_mode
        environment = kernel_environment(
            ipykernel, IPYTHONDIR=str(self.folder / ".ipython"), **(env or {})
        )
        self._log = open(self.folder / "kernel.log", "ab")  # noqa: SIM115 (a restart needs it)
        self.manager.start_kernel(
            cwd=str(folder),
            env=environment,
            extra_arguments=list(arguments),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        try:
            self.client.wait_for_ready(PATIENCE)
            if load:
                self.run("%load_ext nbcancel")
        except BaseException:
            self.close()
            raise

    @property
    def pid(self):
        """The first pid, which is the supervisor's after an early load."""
        return self.manager.provisioner.pid

    def process(self):
        """The one that runs the cells just now. The kernel must be idle."""
        cell = self.run("", silent=True, user_expressions={"pid": "__import__('os').getpid()"})
        return psutil.Process(int(cell.replies[0]["user_expressions"]["pid"]["data"]["text/plain"]))

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        self._log.close()
        self._claim.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def start(self, code, **options):
        if self._may_be_aborting:
            self._wait_until_aborting_ends()
        cell = Cell(self, code, options.get("stop_on_error", True))
        self._cells[self.client.execute(code, **options)] = cell
        return cell

    def _wait_until_aborting_ends(self):
        """After an error, ipykernel aborts new cells too, until its event loop has turned.

        That has happened once a later cell runs, or two requests in turn have been answered.
        """
        self._may_be_aborting = False

        def has_turned():
            running = (c.outputs("execute_input") and not c.replies for c in self._cells.values())
            return request.outputs("is_complete_reply") or any(running)

        for _ in range(2):  # not kernel_info, whose banner draws a random number
            request = self._cells[self.client.is_complete("")] = Cell(self, "(is complete)")
            self.wait_until(has_turned, "the kernel to stop aborting")

    def ask(self, kind, **content):
        """Send a request on the control channel, and return what its reply says."""
        request = self.client.session.msg(kind, content)
        self.client.control_channel.send(request)
        while True:
            reply = receive(self.client.control_channel)
            if reply["parent_header"]["msg_id"] == request["header"]["msg_id"]:
                return reply["content"]

    def forget_cells(self):
        """Free what the cells so far have shown."""
        self._cells.clear()

    def start_in(self, subshell, code):
        session, cell = self.client.session, Cell(self, code)
        request = session.msg("execute_request", {"code": code, "silent": False})
        request["header"]["subshell_id"] = subshell
        self._cells[request["header"]["msg_id"]] = cell
        self.client.shell_channel.send(request)
        return cell

    def attempt(self, code, **options):
        """Run a cell to its end, however it ends."""
        return self.start(code, stop_on_error=False, **options).wait()

    def run(self, code, **options):
        """Run a cell that must succeed."""
        cell = self.attempt(code, **options)
        assert cell.status == "ok", f"{cell}: {cell.traceback or cell.text or cell.replies}"
        return cell

    def value(self, expression):
        """The value of an expression whose repr is a literal."""
        return ast.literal_eval(self.run(f"print(repr(({expression})))").stdout)

    def processes(self):
        kernel = psutil.Process(self.pid)
        return [kernel, *kernel.children(recursive=True)]

    def tagged_processes(self):
        """Those that have inherited its IPYTHONDIR, which orphans have too."""
        found, folder = set(), str(self.folder / ".ipython")
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("IPYTHONDIR") == folder:
                    found.add(process)
        return found

    def cpu_seconds(self):
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def wait_until_at_rest(self):
        def is_at_rest():
            before = self.cpu_seconds()
            self.listen_for(0.5)
            return self.cpu_seconds() - before < 0.1

        self.wait_until(is_at_rest, "the computing to end")

    def start_stuck(self, code, **options):
        """Start a cell whose last line burns CPU, and wait until it does."""
        # Output cannot say so: it may not leave a kernel whose GIL is held.
        marker = self.folder / "began"
        marker.unlink(missing_ok=True)
        *first, last = code.split("\n")
        lines = [*first, f"open({str(marker)!r}, 'w').close()", last]
        cell = self.start("\n".join(lines), **options)
        self.wait_until(lambda: cell.ended or marker.exists(), f"{cell} to begin")
        before = self.cpu_seconds()
        self.wait_until(lambda: cell.ended or self.cpu_seconds() > before + 0.2, "it to burn CPU")
        return cell

    def stop(self):
        """Press the front end's Stop."""
        self._last_stop = time.monotonic()
        self.manager.interrupt_kernel()

    def stop_again(self):
        """Press it again, late enough not to count as a double click."""
        self.wait_until(lambda: time.monotonic() > self._last_stop + 0.9, "a pause")
        self.stop()

    def buttons(self, label, of=""):
        """The comm ids of the enabled buttons with this label, oldest first.

        ``of`` is part of a step's name: the button of a step that has ended stays for a moment.
        """
        return [
            comm_id
            for comm_id, state in self.widgets.items()
            if state.get("_model_name") == "ButtonModel"
            and state["description"] == label
            and not state["disabled"]
            and of in (state["tooltip"] or "")
        ]

    def click(self, label, index=-1, of=""):
        comm_id = self.wait_until(lambda: self.buttons(label, of), f"a {label} button")[index]
        self.send_comm(comm_id, {"method": "custom", "content": {"event": "click"}})

    def send_comm(self, comm_id, data):
        message = self.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
        self.client.shell_channel.send(message)

    def widget_text(self):
        """What the widgets say, in words."""
        words = re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", self.widget_markup())
        return html.unescape(re.sub(" +", " ", words))

    def widget_markup(self):
        return "\n".join(str(state.get("value", "")) for state in self.widgets.values())

    def wait_for_widgets(self, pattern):
        """Wait until the widgets' words match, and return the match."""
        return self.wait_until(lambda: re.search(pattern, self.widget_text()), repr(pattern))

    def wait_until(self, condition, what="the condition", timeout=PATIENCE):
        """Take in messages until ``condition()`` is true, and return its value."""
        end = time.monotonic() + timeout
        while not (value := condition()):
            if time.monotonic() > end:
                log = (self.folder / "kernel.log").read_text()[-2000:]
                recent = [cell.text[-1000:] for cell in list(self._cells.values())[-2:]]
                raise AssertionError(f"gave up waiting for {what}\n{recent}\n{log}")
            self._take_messages()
        return value

    def wait_for_requests(self):
        """Wait until the queued cells have arrived. Nothing answers them, so ask the system."""

        def is_read():
            port = f":{self.manager.shell_port:04X}"
            rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
            return all(row[4] == "00000000:00000000" for row in rows if port in row[1] + row[2])

        self.listen_for(0.1)  # for ZeroMQ's own thread to write them
        self.wait_until(is_read, "the requests to be read")

    def listen_for(self, seconds):
        """For showing that nothing comes."""
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end)

    def _take_messages(self):
        client = self.client
        channels = [client.iopub_channel, client.shell_channel, client.stdin_channel]
        readable, _, _ = zmq.select([channel.socket for channel in channels], [], [], 0.01)
        for channel in channels:
            if channel.socket in readable:
                self._take(receive(channel))

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id"), self.strays)
        if kind == "execute_reply":
            cell.replies.append(content)
            self._may_be_aborting |= cell.stops_on_error and content["status"] == "error"
        elif kind == "input_request":
            self.prompts.append(content["prompt"])
            if self.answers:
                self.client.input(self.answers.pop(0))
        else:
            cell.all_messages.append(message)
            if not is_auto_panel(content):
                cell.messages.append(message)
        if kind.startswith("comm_"):
            self.widget_messages.append(message["header"])
            self.all_widget_states = content["data"].get("states", self.all_widget_states)
        if kind in ("comm_open", "comm_msg"):
            self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        elif kind == "comm_close":
            self.widgets.pop(content["comm_id"], None)
