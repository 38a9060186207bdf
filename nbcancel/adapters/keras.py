"""Keras, on any backend: keeps it from swallowing a cancel."""

from __future__ import annotations

from nbcancel.cancel import deliveries

from .registry import Adapter, patches_of

# It runs after every batch, under a bare `except`. The name is only ever compared with a frame's.
_CONVERTS_LOGS = ("keras.src.utils.python_utils", "pythonify_logs")


class KerasAdapter(Adapter):
    """Has ``Cancelled`` raised again once the function that converts a batch's logs returns."""

    def install(self) -> None:
        patches_of(self).append(deliveries.swallowers, _CONVERTS_LOGS)
