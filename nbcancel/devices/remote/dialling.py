"""Opening Dask connections, and telling why one could not be opened."""

from __future__ import annotations

import asyncio
from typing import Any

from nbcancel.cancel import summarize

_PROBE_SECONDS = 1.0


async def dial(address: str, seconds: float, arguments: dict[str, Any]) -> Any:
    from distributed.comm import connect, parse_address
    from distributed.comm.registry import get_backend

    try:
        async with asyncio.timeout(seconds + _PROBE_SECONDS):  # Dask's limit omits the handshake
            return await connect(address, seconds, **arguments)
    except OSError as error:
        if not isinstance(error.__cause__, TimeoutError) or isinstance(error, TimeoutError):
            raise
        # Dask tries until no time is left, so its last error hides that of the earlier attempts.
        scheme, location = parse_address(address)
        async with asyncio.timeout(_PROBE_SECONDS):
            comm = await get_backend(scheme).get_connector().connect(location, **arguments)
        comm.abort()
        raise


async def exchange(comm: Any, request: dict[str, Any]) -> Any:
    try:
        await comm.write(request)
        return await comm.read()
    except BaseException:
        comm.abort()
        raise


def _root(error: BaseException) -> BaseException:
    while error.__cause__ is not None and not isinstance(error, TimeoutError):
        error = error.__cause__
    return error


def is_refusal(error: BaseException) -> bool:
    root = _root(error)
    return isinstance(root, ConnectionRefusedError) or "no endpoint" in str(root)


def explain(error: BaseException) -> str:
    root = _root(error)
    if is_refusal(error):
        return "the connection was refused"
    if isinstance(root, TimeoutError):
        return "it timed out"
    if "TLS expects" in str(root):
        return "TLS needs certificates; pass a Client that has them, or set them in Dask's config"
    if "Stream is closed" in str(root) or isinstance(root, ConnectionResetError):
        return "the connection was closed at once; check the port, and whether it needs TLS"
    return summarize(root)
