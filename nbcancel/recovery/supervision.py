"""Starts the supervisor, and gives it Jupyter's ports.

If the extension loads *early*, the kernel forks: the child goes on as the kernel, and the first pid
becomes the supervisor. It is *late* if a fork would lose something of the user's. The supervisor
then starts beside the kernel, which keeps the first pid until it has to be replaced.

Invariant: nothing is given up before the supervisor's program has been seen to start, and the
system to allow all that it needs.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NoReturn

from nbcancel._util import debug
from nbcancel._util.files import file_in_memory
from nbcancel.cancel import unowned
from nbcancel.kernel import ports, rewiring
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.private_names import Unsupported
from nbcancel.steps import front_end
from nbcancel.supervisor import waiter
from nbcancel.supervisor.protocol import ROUTED, Ends, Setup, SharedState

from . import lateness, reports
from .detaching import Detaching
from .link import Contact, Link
from .restore.history import History
from .snapshot import descriptors, forking, native

_PROGRAM = """# nbcancel supervisor
import os, sys
sys.path += {path}
for number in map(int, os.listdir("/proc/self/fd")):
    if number > 2 and number not in {kept}:
        os.closerange(number, number + 1)
os.chdir("/")
{start}
"""
_IMPORT = "from nbcancel.supervisor.program import main"
_IMPORT_TRIAL = "from nbcancel.supervisor.trial import main"
# It leaves its parent, so that a cell that waits for all of its children does not wait for it.
_DETACH = "if pid := os.fork(): os.write(1, b'%d' % pid); os._exit(0)\nos.dup2(2, 1)"


def start(kernel: object) -> Link:
    """The link to the supervisor, which is started if need be. May raise ``Unsupported``."""
    if Link.current:
        return Link.current
    if not native.is_available():
        raise Unsupported("this C library or processor")
    app = KernelApp.of(kernel)
    try:
        _try_out()
        names, inner = _private_listeners([*ROUTED, "iopub"])
        setup, ends = _prepare(app, inner)
    except (OSError, subprocess.CalledProcessError) as error:
        refusal = getattr(error, "output", b"").decode(errors="replace").strip()
        cause = getattr(error, "strerror", None) or refusal or "its program fails"
        print(reports.no_supervisor(cause), file=sys.stderr)
        raise Unsupported("nbcancel's helper process missing") from None
    why_late = lateness.obstacle(app)
    debug("starting the supervisor %s", "late" if why_late else "early")
    setup.peers = ports.leave(app, f"ipc:///proc/{os.getpid()}/fd/{names['iopub']}")
    setup.requests, setup.subshells = app.take_requests(), {*ports.subshells(app)}
    known, theirs = {app.being_served(), *app.waiting_ids()}, [*_numbers(setup), *names.values()]
    app.keep_cell_files_of(setup.first_pid)
    why_late = why_late or _start_above(app, setup, theirs)
    supervisor = _start_beside(app, setup, theirs) if why_late else os.getppid()
    addresses = {name: f"ipc:///proc/{supervisor}/fd/{number}" for name, number in names.items()}
    for_waiter = supervisor, setup.news_pipe[1], setup.status_pipe[0]
    link = Link(Contact(ends, supervisor, setup.first_pid, addresses, for_waiter))
    for number in {*theirs} - {names["iopub"]}:
        os.close(number)
    inheritance = link.take_over(app.being_served())
    os.close(names["iopub"])  # now that the output's socket has had the time to connect by it
    ports.restore_subshells(app, inheritance.subshells)
    app.enqueue(inheritance.requests, but=known)
    ports.connect(app, addresses)
    link.tell("serving")
    if why_late:
        print(reports.loaded_late(why_late, lateness.is_unavoidable(app)), file=sys.stderr)
    return link


def _try_out() -> None:
    for end in socket.socketpair(type=socket.SOCK_SEQPACKET):
        end.close()
    name, listener = (each["trial"] for each in _private_listeners(["trial"]))
    try:
        with file_in_memory() as file:
            call = f"main({os.getpid()}, {name}, {file.fileno()})"
            _run(_command(f"{_IMPORT_TRIAL}; {call}", []), stderr=subprocess.DEVNULL)
    finally:
        os.close(name)
        os.close(listener)


def _private_listeners(channels: list[str]) -> tuple[dict[str, int], dict[str, int]]:
    """By channel: a descriptor that is a listening socket's only name, and that socket.

    Only this user can follow a process's descriptors, and nothing is left on the disk.
    """
    names, listeners = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        place = os.open(folder, os.O_PATH)  # a socket's path must be short
        try:
            for channel in channels:
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind(path := f"/proc/self/fd/{place}/nbcancel-{channel}")
                    os.chmod(path, 0o600)
                    listener.listen()
                    names[channel], listeners[channel] = os.open(path, os.O_PATH), listener.detach()
        finally:
            os.close(place)
    return names, listeners


def _prepare(app: KernelApp, inner_listeners: dict[str, int]) -> tuple[Setup, Ends]:
    """What the supervisor starts with, but for the front ends' state, and the kernel's ends."""
    link, standby = (socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2))
    for end in (*link, *standby):
        end.setblocking(True)  # whatever the default timeout
    crashes = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with file_in_memory() as page:
        page.truncate(ctypes.sizeof(SharedState))
        theirs, ours = (
            Ends(link[side].detach(), standby[side].detach(), crashes[side], os.dup(page.fileno()))
            for side in range(2)
        )
    stock, session = app.stock, app.kernel.session
    header, secret = session.msg_header(""), getattr(stock, "curve_secretkey", None)
    setup = Setup(
        ends=theirs,
        first_pid=os.getpid(),
        kernel=os.getpid(),
        listeners=ports.copy_listeners(app),
        inner_listeners=inner_listeners,
        news_pipe=os.pipe(),
        status_pipe=os.pipe(),
        key=session.key,
        signature_scheme=session.signature_scheme,
        header={name: header[name] for name in ("session", "username", "version")},
        curve_keys=(stock.curve_publickey, secret) if secret else None,
        welcomes_subscribers=ports.welcomes_subscribers(app),
        ends_with_launcher=stock.poller is not None,
    )
    return setup, ours


def _numbers(setup: Setup) -> Iterator[int]:
    for group in (vars(setup.ends), setup.listeners, setup.inner_listeners):
        yield from group.values()
    yield from (*setup.news_pipe, *setup.status_pipe)


def _start_above(app: KernelApp, setup: Setup, kept: list[int]) -> str | None:
    """Returns None in the child, which is the kernel from then on, or why there is no child."""
    history = History(app.shell)
    history.write_out()
    with _blocking(signal.valid_signals()), history.at_rest():
        detaching = Detaching() if front_end.signals_descendants else None
        try:
            child = forking.fork_unnoticed()
        except forking.NoSnapshot as why:
            if detaching:
                detaching.close()
            return str(why)
        if detaching and child:
            detaching.in_first_pid(child, setup, app.restore_standard_streams)
        elif detaching:
            apart = replace(setup, is_detached=True)
            detaching.in_child(lambda k: _become_supervisor(app, replace(apart, kernel=k), kept))
        if child:
            _become_supervisor(app, replace(setup, kernel=child), kept)
    inherited = list(filter(app.owns, descriptors.open_now()))
    with _blocking([signal.SIGINT]), descriptors.marking_new():
        rewiring.rewire(app)
    for number in inherited:
        os.close(number)
    history.renew()
    return None


def _become_supervisor(app: KernelApp, setup: Setup, kept: list[int]) -> NoReturn:
    os.setpgid(setup.kernel, setup.kernel)
    waiter.adopt_orphans()
    with _pickled(setup) as file:
        kept = [*kept, file.fileno()]
        for number in kept:
            os.set_inheritable(number, True)
        app.restore_standard_streams()
        os.execv(sys.executable, _command(f"{_IMPORT}; main({file.fileno()})", kept))


def _start_beside(app: KernelApp, setup: Setup, kept: list[int]) -> int:
    with _blocking([signal.SIGINT]), _pickled(setup) as file:
        kept = [*kept, file.fileno()]
        command = _command(f"{_DETACH}\n{_IMPORT}; main({file.fileno()})", kept)
        return int(_run(command, pass_fds=kept, stderr=app.original_stderr()))


@contextlib.contextmanager
def _blocking(signals: Iterable[int]) -> Iterator[None]:
    """New threads inherit the mask. So does the supervisor, until it can handle the signals."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _pickled(setup: Setup) -> IO[bytes]:
    pickle.dump(setup, file := file_in_memory())
    file.seek(0)
    return file


def _command(start: str, kept: list[int]) -> list[str]:
    """The kernel's own arguments follow, as people and tools look for those in the process list."""
    homes = [str(Path(sys.modules[name].__file__ or "").parents[1]) for name in ("zmq", "nbcancel")]
    program = _PROGRAM.format(path=homes, kept=kept, start=start)
    return [sys.executable, "-S", "-P", "-c", program, *sys.orig_argv[1:]]


def _run(command: list[str], *, stderr: int, pass_fds: Sequence[int] = ()) -> bytes:
    # By way of a shell, or a debugger that is on would attach itself and keep Python waiting.
    if os.access("/bin/sh", os.X_OK):
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    with unowned():
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=stderr, pass_fds=pass_fds
        )
