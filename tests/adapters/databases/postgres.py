"""A throw-away PostgreSQL server on loopback."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.harness.waiting import PATIENCE, wait_until


def find_programs():
    """The folder that has ``initdb`` and ``postgres``, or None."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


@contextlib.contextmanager
def running_server():
    """Yields a connection string."""
    import psycopg

    programs = find_programs()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"postgresql://tester@127.0.0.1:{port}/postgres"

    with tempfile.TemporaryDirectory(prefix="nbcancel-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        initdb = [programs / "initdb", "-D", "data", "-U", "tester", "-A", "trust", "--no-sync"]
        subprocess.run([*initdb, "-E", "UTF8", "--no-locale"], check=True, **options)
        settings = [
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
            "-F",
            "-c",
            "log_min_messages=panic",
        ]
        server = subprocess.Popen([programs / "postgres", "-D", "data", *settings], **options)

        def answers():
            assert server.poll() is None, "PostgreSQL did not start"
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(address):
                return True

        try:
            wait_until(answers, "PostgreSQL to start")
            yield address
        finally:
            server.send_signal(signal.SIGINT)
            server.wait(PATIENCE)
