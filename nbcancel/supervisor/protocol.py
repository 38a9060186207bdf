"""What the supervisor, the kernel and its snapshot tell each other.

Jupyter's messages go over ZeroMQ. Beside those there are two socket pairs, which every later kernel
inherits. On the *link* all send to the supervisor, and the kernel listens. On the *standby* socket
only the process that is to become the kernel listens. Each packet is one pickled tuple. What must
be known of a kernel that can no longer speak is in a shared page.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import signal
from dataclasses import dataclass, field
from typing import Any

from nbcancel._util import procfs

#: How the kernel's sockets know the supervisor. It heads the senders of each request.
ROUTING_ID = b"nbcancel"
#: The channels on which front ends send requests or answers.
ROUTED = ("shell", "control", "stdin")
#: A thread of the first pid that gets one of these waits, with all signals blocked but the others.
CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")
#: What the supervisor sends for a press of Stop, since libraries make SIGINT fatal. Python runs
#: handlers in the order of their numbers, and this one comes before the private signal's.
PRESS_SIGNAL: int = getattr(signal, "SIGRTMIN", 0) + 6
_LARGEST_PACKET = 1 << 16

RawMessage = list[bytes]


class SharedState(ctypes.Structure):
    """The running plain cell, as the kernel last described it. Times are monotonic."""

    _fields_ = (
        # Posting it turns a kernel that has the first pid into the waiter.
        ("exec_semaphore", ctypes.c_char * 64),
        # Each is 0 if there is none.
        ("step_id", ctypes.c_int64),
        ("snapshot", ctypes.c_int),
        ("called_snapshot", ctypes.c_int),
        ("gil_holder", ctypes.c_int),
        ("answered_at", ctypes.c_double),
        ("cancelled_at", ctypes.c_double),
        # The supervisor's time for the first press, which the kernel may hear of much later.
        ("pressed_at", ctypes.c_double),
        # The seconds from then to a force, if the front end sends no second press.
        ("force_after", ctypes.c_double),
        ("level", ctypes.c_int),
        ("has_responded", ctypes.c_bool),
        ("is_query", ctypes.c_bool),
        ("is_shielded", ctypes.c_bool),
        ("was_advised", ctypes.c_bool),
        ("was_sent_sigint", ctypes.c_bool),
        ("is_archived", ctypes.c_bool),
        ("is_showing_error", ctypes.c_bool),
        # The kernel is writing its archive, for a restart.
        ("is_packing", ctypes.c_bool),
        ("force_at", ctypes.c_double),
        ("break_shield_at", ctypes.c_double),
        ("deadline_reason", ctypes.c_char * 120),
        # The cell's top-level statement that is running.
        ("first_line", ctypes.c_int),
        ("last_line", ctypes.c_int),
        # Those count from below the cell's magics.
        ("is_in_body", ctypes.c_bool),
        ("filename", ctypes.c_char * 1024),
    )

    @property
    def has_had_sigint(self) -> bool:
        """Whether a Stop has reached the cell as SIGINT.

        Only a front end that signals each descendant, and so the kernel too, signals the snapshot.
        """
        return self.was_sent_sigint or procfs.has_signal(self.snapshot, "ShdPnd", signal.SIGINT)

    @staticmethod
    def of(descriptor: int) -> SharedState:
        """Map it for good. Python's ``mmap`` would open a copy, which a snapshot must cut off."""
        c_mmap = ctypes.CDLL(None).mmap
        c_mmap.restype, access = ctypes.c_void_p, mmap.PROT_READ | mmap.PROT_WRITE
        size, offset = ctypes.c_size_t(ctypes.sizeof(SharedState)), ctypes.c_long(0)
        address = c_mmap(None, size, access, mmap.MAP_SHARED, descriptor, offset)
        if address == ctypes.c_void_p(-1).value:
            raise MemoryError("no room for a page of shared memory")
        return SharedState.from_address(address)


@dataclass
class Ends:
    """One side's descriptors."""

    link: int
    standby: int
    #: The pipe to which a crashing kernel writes its stack.
    crashes: int
    shared: int


@dataclass
class Setup:
    """All that the supervisor starts with."""

    ends: Ends
    first_pid: int
    kernel: int
    #: By channel: the listening sockets of Jupyter's ports, and those for the kernel.
    listeners: dict[str, int]
    inner_listeners: dict[str, int]
    #: The pipes for the waiter, if one is ever needed: its news, and its exit status.
    news_pipe: tuple[int, int]
    status_pipe: tuple[int, int]
    key: bytes
    signature_scheme: str
    #: The fields that are the same in all of the kernel's headers.
    header: dict[str, str]
    #: The public and the secret key, if the ports are encrypted.
    curve_keys: tuple[bytes, bytes] | None
    welcomes_subscribers: bool
    ends_with_launcher: bool
    #: Whether the supervisor and the kernel are no descendants of the first pid.
    is_detached: bool = False
    #: By channel, how many peers will connect again.
    peers: dict[str, int] = field(default_factory=dict)
    #: The shell requests that the kernel had taken but not answered, and its subshells.
    requests: list[RawMessage] = field(default_factory=list)
    subshells: set[str] = field(default_factory=set)


@dataclass
class CellStart:
    """A plain cell that is about to run."""

    step_id: int
    request_id: str
    number: int
    #: What a force would do, for the advice after a first Stop.
    advice: str
    shows_line: bool


@dataclass
class Look:
    """What the widgets of the kernel's ipywidgets look like."""

    style_sheet: str
    module_version: str
    protocol_version: str


@dataclass
class Order:
    """Why a snapshot must take over. It is a force, unless there is an ``error``."""

    reason: object = None
    #: What the cell ends with, if the kernel has been lost.
    error: BaseException | None = None
    #: The thread that holds the GIL, if one does.
    gil_holder: int = 0
    #: As in "at line 3: model.fit(x)".
    place: str = ""


@dataclass
class Inheritance:
    """What a process gets as it becomes the kernel."""

    #: The shell requests that have yet to be served, oldest first.
    requests: dict[str, RawMessage]
    subshells: set[str]


def send(descriptor: int, *message: object) -> None:
    os.write(descriptor, pickle.dumps(message))


def receive(descriptor: int) -> tuple[Any, ...]:
    """The next message. Raises ``EOFError`` once the other side is gone."""
    try:
        message: tuple[Any, ...] = pickle.loads(os.read(descriptor, _LARGEST_PACKET))
    except ConnectionError:
        raise EOFError from None
    return message
