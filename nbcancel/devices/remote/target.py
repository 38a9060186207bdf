"""What ``connect`` was asked to connect to."""

from __future__ import annotations

import importlib.util
import pickle
import re
import sys
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from nbcancel._util import Duration, parse_timeout

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
_TAKEN = ("kernel", "cpu", "gpu", "cuda")
_EXAMPLE = "write the scheduler's address, such as tcp://10.0.0.5:8786"


class Target(NamedTuple):
    """The cluster to connect to, and how."""

    address: str
    #: Seconds, or None for never.
    keep_alive: float | None
    #: Dask's settings and the client's ``Security``, pickled.
    access: bytes


def read_target(where: Any, keep_alive: Duration | None) -> Target:
    seconds = parse_timeout(keep_alive)
    if not _has_dask():
        raise ImportError("a remote device needs Dask: pip install distributed")
    address, security = where, None
    if not isinstance(where, str):
        address, security = _address_of(where), getattr(where, "security", None)
    config = sys.modules.get("dask.config")
    settings = config.config.get("distributed") if config else None
    return Target(_checked(address.strip()), seconds, pickle.dumps((settings, security or None)))


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        rule = "use a letter, then letters, digits or _.-"
        raise ValueError(f"{name!r} cannot name a device: {rule}")
    if name.lower() in _TAKEN:
        raise ValueError(f"the name {name!r} is kept for this machine's devices; choose another")


def _has_dask() -> bool:
    try:
        return importlib.util.find_spec("distributed") is not None
    except (ImportError, ValueError):
        return False


def _address_of(where: Any) -> str:
    """Of a ``Client``, or of a cluster object such as ``LocalCluster``."""
    if str(getattr(where, "status", "")).endswith(("closed", "closing")):
        raise ValueError(f"this {type(where).__name__} has been closed")
    address = getattr(where, "scheduler_address", None)
    address = address or getattr(getattr(where, "scheduler", None), "address", None)
    if not isinstance(address, str):
        raise TypeError(f"connect needs an address or a running Dask Client, but got {where!r}")
    return address


def _checked(address: str) -> str:
    full = address if "://" in address else f"tcp://{address}"
    scheme = full.partition("://")[0]
    if scheme in ("http", "https"):
        raise ValueError(f"{address!r} looks like the dashboard's address; {_EXAMPLE}")
    if scheme in ("tcp", "tls"):
        try:
            parts = urlsplit(full)
            is_whole = parts.hostname and parts.port and full == f"{scheme}://{parts.netloc}"
        except ValueError:
            is_whole = False
        if not is_whole or re.search(r"[\s@]", full):
            raise ValueError(f"cannot read the address {address!r}; {_EXAMPLE}")
    else:
        from distributed.comm.registry import get_backend

        try:
            get_backend(scheme)
        except ValueError:
            problem = f"Dask knows no protocol {scheme!r}, in {address!r}"
            raise ValueError(f"{problem}; {_EXAMPLE}") from None
    return address
