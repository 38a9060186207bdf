"""``%devices``, with its ``connect`` and ``disconnect``."""

from __future__ import annotations

import re

from IPython.core.error import UsageError

from nbcancel._util import format_duration
from nbcancel.devices.session import Session
from nbcancel.widgets import tables

from .arguments import Parser, read_timeout

_CONNECT_USAGE = "connect ADDRESS [--name NAME] [--keep-alive DURATION]"
_LIST = Parser("%devices", f"[{_CONNECT_USAGE} | disconnect NAME]")
_CONNECT = Parser("%devices", _CONNECT_USAGE)
_CONNECT.add_argument("address", metavar="ADDRESS")
_CONNECT.add_argument("--name", default="cluster")
_CONNECT.add_argument("--keep-alive", nargs="+", default=["600"])
_DISCONNECT = Parser("%devices", "disconnect NAME")
_DISCONNECT.add_argument("name", nargs="?", default="cluster")


def run_line(session: Session, line: str) -> None:
    command, rest = (*line.split(maxsplit=1), "", "")[:2]
    if command == "connect":
        _connect(session, rest)
    elif command == "disconnect":
        name = _DISCONNECT.parse_line(rest).name
        try:
            session.disconnect(name)
        except ValueError as error:
            raise UsageError(str(error)) from None
        print(f"Disconnected {name}.")
    else:
        _LIST.parse_line(line)
        print(tables.as_text(tables.DEVICE_HEADINGS, map(tables.device_row, session.devices)))


def _connect(session: Session, line: str) -> None:
    # argparse would take a negative duration for a flag, and hide the real mistake.
    arguments = _CONNECT.parse_line(re.sub(r"(?<=--keep-alive)\s+(?=-[\d.])", "=", line))
    name, seconds = arguments.name, read_timeout(" ".join(arguments.keep_alive))
    try:
        session.connect(arguments.address, name=name, keep_alive=seconds or 0)
    except (ValueError, ImportError, ConnectionError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    count = sum(device.name.startswith(f"{name}:") for device in session.devices)
    lease = format_duration(seconds) if seconds else "never expires"
    print(
        f"Connected {name} to {arguments.address}: "
        f"{count} Dask worker{'s' * (count != 1)}, keep-alive {lease}."
    )
