"""Lets the core turn the adapters on where there is no session, without importing them."""

from __future__ import annotations

from collections.abc import Callable

#: Set by the adapters' registry. Calls of the two must be paired.
acquire: Callable[[], None] = lambda: None  # noqa: E731
release: Callable[[], None] = lambda: None  # noqa: E731
are_on: Callable[[], bool] = lambda: True  # noqa: E731
