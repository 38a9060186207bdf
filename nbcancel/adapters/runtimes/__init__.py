"""Frameworks whose runtime lasts as long as the process that started it."""

from __future__ import annotations

import functools
from typing import Any

from nbcancel._util import call_and_log

from .base import Runtime
from .cupy import CuPy
from .jax import Jax
from .polars import Polars
from .tensorflow import Keras, TensorFlow
from .torch import Torch

_RUNTIMES = (TensorFlow(), Jax(), Torch(), CuPy(), Polars())
# Keras has no runtime but its backend's, and its classes also derive from the backend's.
_HOLDERS = (Keras(), *_RUNTIMES)


def live_runtimes() -> list[str]:
    """The names of the runtimes that have been started in this process."""
    return [runtime.name for runtime in _live()]


def free_caches() -> None:
    for runtime in _live():
        call_and_log(runtime.free_caches)


def runtime_held_by(value: object) -> Runtime | None:
    """The runtime that this very object needs, leaving aside what it contains."""
    for runtime in _candidates(type(value)):  # type: ignore[arg-type]
        if runtime.holds(value):
            return runtime
    return None


def to_host(value: Any) -> Any:
    """Plain data for a value that needs a runtime, or ``NotImplemented``."""
    for runtime in _candidates(type(value)):  # type: ignore[arg-type]
        if (data := runtime.to_host(value)) is not NotImplemented:
            return data
    return NotImplemented


def _live() -> list[Runtime]:
    return [runtime for runtime in _RUNTIMES if runtime.is_imported() and runtime.is_live()]


@functools.lru_cache(maxsize=1024)
def _candidates(cls: type) -> tuple[Runtime, ...]:
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    return tuple(runtime for runtime in _HOLDERS if runtime.packages & packages)
