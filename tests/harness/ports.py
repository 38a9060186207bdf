"""Ports for a kernel that nothing else will take before the kernel binds them.

jupyter_client asks the system for free ones and lets go of them, so another test's kernel or any
outgoing connection may get one first. These lie below the range that the system hands out.
"""

import contextlib
import random
import socket

_NAMES = ("shell_port", "iopub_port", "stdin_port", "control_port", "hb_port")
_FIRST_PORTS = range(20_000, 32_000, len(_NAMES) + 1)


def reserve():
    """Returns a socket, which keeps other tests off the ports until it is closed, and the ports."""
    for first in random.SystemRandom().sample(_FIRST_PORTS, 100):
        ports = {name: first + offset for offset, name in enumerate(_NAMES, 1)}
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_free:
            claim = unless_free.enter_context(socket.create_server(("127.0.0.1", first)))
            for port in ports.values():
                socket.create_server(("127.0.0.1", port)).close()
            unless_free.pop_all()
            return claim, ports
    raise OSError("there are no free ports for a kernel")
