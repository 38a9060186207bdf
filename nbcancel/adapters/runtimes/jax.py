"""JAX."""

from __future__ import annotations

import sys
from typing import Any

from .base import Runtime


class Jax(Runtime):
    name = "JAX"
    module = "jax"
    packages = frozenset({"jax", "jaxlib"})

    def is_live(self) -> bool:
        bridge = sys.modules.get("jax._src.xla_bridge")
        return bool(getattr(bridge, "backends_are_initialized", bool)())

    def holds(self, value: object) -> bool:
        jax = sys.modules.get("jax")
        if jax is None:
            return False
        placed = (jax.Array, jax.Device, jax.sharding.Sharding, jax.sharding.Mesh)
        # A jitted function could travel, but would be compiled anew in every step.
        return isinstance(value, placed) or type(value).__name__ == "PjitFunction"

    def to_host(self, value: Any) -> Any:
        jax = sys.modules["jax"]
        if not isinstance(value, jax.Array):
            return NotImplemented
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return sys.modules["numpy"].array(value)

    def state(self, value: Any) -> Any:
        return None  # its values never change

    def free_caches(self) -> None:
        sys.modules["jax"].clear_caches()
