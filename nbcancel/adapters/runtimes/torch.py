"""PyTorch. On the CPU it has no runtime that a reset or a fork would have to care about."""

from __future__ import annotations

import sys
from typing import Any

from .base import Runtime


class Torch(Runtime):
    name = "PyTorch"
    module = "torch"
    packages = frozenset({"torch"})

    def is_live(self) -> bool:
        return bool(self._started_backends())

    def _started_backends(self) -> list[Any]:
        backends = (getattr(sys.modules["torch"], name, None) for name in ("cuda", "xpu"))
        return [backend for backend in backends if backend and backend.is_initialized()]

    def holds(self, value: Any) -> bool:
        torch = sys.modules["torch"]
        if isinstance(value, torch.Tensor | torch.UntypedStorage | torch.Generator):
            return value.device.type not in ("cpu", "meta")
        return isinstance(value, torch.cuda.Stream | torch.cuda.Event)

    def to_host(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if isinstance(value, torch.Tensor):
            return value.detach().cpu()
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return value.state_dict()
        return NotImplemented

    def free_caches(self) -> None:
        for backend in self._started_backends():
            backend.empty_cache()
