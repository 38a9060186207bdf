"""Tells JupyterLab when an ``input()`` has ended without its answer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nbcancel._util import Patches
from nbcancel.cancel import transparent
from nbcancel.supervisor.requests import input_guard_release

from .output.cell_outlet import publish


def install(kernel: Any, patches: Patches) -> None:
    for name in ("raw_input", "getpass"):
        patches.replace(kernel, name, _reporting_interrupts(kernel, getattr(kernel, name)))


def _reporting_interrupts(kernel: Any, ask: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(ask)
    @transparent
    def ask_user(*args: Any, **kwargs: Any) -> str:
        try:
            return ask(*args, **kwargs)
        except KeyboardInterrupt:
            _release(kernel)
            raise

    return ask_user


def _release(kernel: Any) -> None:
    request = kernel.get_parent("shell")
    if message := input_guard_release(request.get("metadata") or {}):
        publish(kernel, *message, request)
