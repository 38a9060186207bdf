"""The old path of ``HoldsRuntime``, until tests/devices/work.py takes it from the package."""

from .pickling.packing import HoldsRuntime

__all__ = ["HoldsRuntime"]
