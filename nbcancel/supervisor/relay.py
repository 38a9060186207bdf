"""Passes messages between the front ends and whichever process is the kernel.

Invariant: a message goes on unchanged and in order. While there is no kernel, requests wait here.
Only a correctly signed message is remembered or acted on; any other is the kernel's to refuse.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from nbcancel._util import debug

from . import connections
from .backlog import Backlog
from .messages import Message, Signer
from .protocol import ROUTED, ROUTING_ID, Inheritance, Setup
from .requests import Request, Requests, input_guard_release
from .sockets import BATCH, Poller, Socket

_LINGER_MILLISECONDS = 1000
# For ZeroMQ's own thread, which cannot be asked whether it has caught up.
_IN_FLIGHT_MILLISECONDS = 2
_LOST_ANSWER = "the kernel's process ended before the answer to this request was sent"


class Relay:
    """Both sets of sockets. Making one waits for the front ends to connect again."""

    def __init__(self, setup: Setup, poller: Poller) -> None:
        self._poller, self._send = poller, poller.send
        #: Each is shown the messages first, and says whether it has dealt with one.
        self.takes_request: Callable[[str, Message], bool] = lambda channel, message: False
        self.takes_output: Callable[[Message], bool] = lambda message: False
        self.requests, self._signer = Requests(), Signer(setup)
        self._subshells, self._welcomes = setup.subshells, setup.welcomes_subscribers
        # The request whose input() waits for its answer.
        self._asking = ""
        self._context = zmq.Context()
        self._outer = {name: self._outer_socket(name, setup) for name in setup.listeners}
        self._inner = {name: self._inner_socket(name) for name in setup.inner_listeners}
        # By channel: the kernel's connection, once it has said hello, and what waits for that.
        self._kernel: dict[str, bytes] = {}
        self._waiting: dict[str, list[Sequence[Any]]] = collections.defaultdict(list)
        with connections.borrowed(setup.listeners["iopub"]) as listener:
            self.backlog = Backlog(connections.address_of(listener))
        for frames in setup.requests:
            if message := self._signer.verified(frames):
                self.requests.add("shell", message, is_sent=True)
        for name, number in setup.inner_listeners.items():
            _listen(self._inner[name], number)
        self._open_ports(setup)
        poller.add(self._outer["hb"], self._echo)
        poller.add(self._outer["iopub"], self._welcome)
        poller.add(self._inner["iopub"], self._pass_output)
        for name in ROUTED:
            poller.add(self._outer[name], functools.partial(self._pass_in, name))
            poller.add(self._inner[name], functools.partial(self._pass_out, name))

    def tidy_backlog(self) -> None:
        self.backlog.tidy()
        self._poller.look_again(self._inner["iopub"])

    def publish(
        self, kind: str, content: object, parent: dict[str, Any], metadata: object = None
    ) -> None:
        """Send output in the kernel's name, which front ends file under the request ``parent``."""
        message = self._signer.make(kind, content, parent, metadata)
        self._send(self._outer["iopub"], [kind.encode(), *message])

    def finish(self, request: Request, answer: dict[str, Any]) -> None:
        """Send whatever the kernel has not sent for a request: its statuses, and ``answer``."""
        message = request.message
        if not request.is_busy:
            self.publish("status", {"execution_state": "busy"}, message.header)
        if request.wants_answer:
            if request.is_cell and answer["status"] == "error":
                shown = {name: answer[name] for name in ("ename", "evalue", "traceback")}
                self.publish("error", shown, message.header)
            kind = message.kind.removesuffix("request") + "reply"
            reply = self._signer.make(kind, answer, message.header, {"status": answer["status"]})
            self._send(self._outer[request.channel], [*message.senders, *reply])
        if not request.is_idle:
            self.publish("status", {"execution_state": "idle"}, message.header)
        self.requests.by_id.pop(message.id, None)

    def catch_up(self) -> None:
        """Pass on what a kernel had sent before it ended."""
        readers = {self._inner[name]: name for name in (*ROUTED, "iopub")}
        while ready := zmq.select([*readers], [], [], _IN_FLIGHT_MILLISECONDS / 1000)[0]:
            for each in ready:
                name = readers[each]
                self._read_output() if name == "iopub" else self._pass_out(name)
        for each in readers:
            self._poller.look_again(each)

    def hand_over(self, serving: str | None) -> Inheritance:
        """Leave the kernel for a successor, which is in the middle of the request ``serving``.

        No request runs twice: one that the old kernel may have begun is answered with an error.
        """
        asking = self.requests.by_id.get(self._asking)
        if asking and (release := input_guard_release(asking.message.metadata)):
            self.publish(*release, asking.message.header)
        self._kernel.clear()
        self._waiting.clear()
        self._waiting["control"] = [each.message.frames for each in self.requests.on("control")]
        current = self.requests.by_id.get(serving or "")
        earlier = self.requests.before(current) if current else []
        for request in self.requests.on("shell"):
            is_begun = request.is_busy or request.is_answered or request in earlier
            is_begun |= request.is_sent and request.is_cell and bool(request.subshell)
            if is_begun and request is not current:
                self.finish(request, error_answer(RuntimeError(_LOST_ANSWER)))
        unserved = (request.message for request in self.requests.on("shell"))
        raw = {message.id: [ROUTING_ID, *map(bytes, message.frames)] for message in unserved}
        debug("handing over %d requests", len(raw))
        return Inheritance(raw, self._subshells)

    def close(self) -> None:
        for each in self._inner.values():
            each.close(linger=0)
        self._context.destroy(linger=_LINGER_MILLISECONDS)

    def _outer_socket(self, name: str, setup: Setup) -> Socket:
        made = self._context.socket(zmq.XPUB if name == "iopub" else zmq.ROUTER)
        made.set(zmq.XPUB_VERBOSE if name == "iopub" else zmq.ROUTER_HANDOVER, 1)
        if setup.curve_keys:
            made.curve_publickey, made.curve_secretkey = setup.curve_keys
            made.curve_server = True
        return made

    def _inner_socket(self, name: str) -> Socket:
        made = self._context.socket(zmq.PULL if name == "iopub" else zmq.ROUTER)
        made.sndhwm, made.rcvhwm = 0, BATCH  # a busy kernel reads nothing, and must lose nothing
        return made

    def _open_ports(self, setup: Setup) -> None:
        handshakes = zmq.EVENT_HANDSHAKE_SUCCEEDED
        arrivals = {name: self._outer[name].get_monitor_socket(handshakes) for name in ROUTED}
        arrivals["iopub"] = self._outer["iopub"]  # which receives subscriptions
        for name, number in setup.listeners.items():
            _listen(self._outer[name], number, is_tcp=isinstance(self.backlog.address, int))
        connections.wait_for_peers(arrivals, setup.peers)
        for name in ROUTED:
            self._outer[name].disable_monitor()
            arrivals[name].close()

    def _echo(self) -> None:
        for frames in self._poller.receive(self._outer["hb"]):
            self._send(self._outer["hb"], frames)

    def _welcome(self) -> None:
        for frames in self._poller.receive(self._outer["iopub"]):
            event, topic = frames[0].bytes[:1], frames[0].bytes[1:]
            if event == b"\1" and self._welcomes:
                content = {"subscription": topic.decode(errors="replace")}
                message = self._signer.make("iopub_welcome", content, {})
                self._send(self._outer["iopub"], [topic, *message] if topic else message)

    def _pass_in(self, name: str) -> None:
        for frames in self._poller.receive(self._outer[name]):
            if message := self._signer.verified(frames):
                if self.takes_request(name, message):
                    continue
                if name == "stdin":
                    self._asking = ""
                else:
                    self.requests.add(name, message, is_sent=name in self._kernel)
                if message.kind == "delete_subshell_request":
                    self._subshells.discard(str(message.content.get("subshell_id")))
            if name in self._kernel:
                self._send(self._inner[name], [self._kernel[name], *frames])
            elif message:
                self._waiting[name].append(frames)

    def _pass_out(self, name: str) -> None:
        for kernel, *frames in self._poller.receive(self._inner[name]):
            if len(frames) == 1:  # its hello
                self._kernel[name] = kernel.bytes
                for request in self.requests.on(name):
                    request.is_sent = True
                for waiting in self._waiting.pop(name, ()):
                    self._send(self._inner[name], [kernel.bytes, *waiting])
                continue
            self._send(self._outer[name], frames)
            if (answer := Message.of(frames)) and answer.kind == "input_request":
                self._asking = str(answer.parent.get("msg_id"))
            elif answer and answer.kind.endswith("_reply"):
                self.requests.note_answer(answer)
                if answer.kind == "create_subshell_reply" and "subshell_id" in answer.content:
                    self._subshells.add(answer.content["subshell_id"])

    def _pass_output(self) -> None:
        if self._poller.is_readable(self._inner["iopub"]) and not self.backlog.is_full:
            self._read_output()

    def _read_output(self) -> None:
        for frames in self._poller.receive(self._inner["iopub"]):
            if (message := Message.of(frames)) and self.takes_output(message):
                continue
            self._send(self._outer["iopub"], self.backlog.counted(frames))
            if message and message.kind == "status":
                self.requests.note_status(message)
            if self.backlog.is_full:
                return


def error_answer(error: BaseException, number: int | None = None) -> dict[str, Any]:
    """The answer to a request that has failed with ``error``."""
    name = type(error).__name__
    content = {"ename": name, "evalue": str(error), "traceback": [f"{name}: {error}"]}
    return {"status": "error", "execution_count": number, **content}


def _listen(each: Socket, listener: int, *, is_tcp: bool = False) -> None:
    each.set(zmq.USE_FD, listener)
    each.bind("tcp://127.0.0.1:1" if is_tcp else "ipc://unused")  # only the transport is read
