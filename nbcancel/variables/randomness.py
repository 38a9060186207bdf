"""The global random generators of Python, NumPy and PyTorch."""

from __future__ import annotations

import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from ..adapters.imports import ImportWatcher

#: By module. Bytes, so that passing a state on imports nothing.
States = dict[str, bytes]


def _get_numpy(module: Any) -> bytes:
    return pickle.dumps((type(module.get_bit_generator()), module.get_state(legacy=False)))


def _set_numpy(module: Any, packed: bytes) -> None:
    kind, state = pickle.loads(packed)
    if type(module.get_bit_generator()) is not kind:
        module.set_bit_generator(kind())
    module.set_state(state)


def _get_torch(torch: Any) -> bytes:
    return bytes(torch.get_rng_state().numpy())


def _set_torch(torch: Any, packed: bytes) -> None:
    seed = torch.initial_seed()
    torch.set_rng_state(torch.frombuffer(bytearray(packed), dtype=torch.uint8))
    if torch.initial_seed() != seed:  # `manual_seed` was called, which also seeds the GPUs
        torch.cuda.manual_seed_all(torch.initial_seed())


_GENERATORS: dict[str, tuple[Callable[[Any], bytes], Callable[[Any, bytes], None]]] = {
    "random": (
        lambda module: pickle.dumps(module.getstate()),
        lambda module, packed: module.setstate(pickle.loads(packed)),
    ),
    "numpy.random": (_get_numpy, _set_numpy),
    "torch": (_get_torch, _set_torch),
}

#: States for libraries that this process has not imported yet.
_waiting: States = {}
_watcher = ImportWatcher()
_independent_in: int | None = None


def capture() -> States:
    states = dict(_waiting)
    for name, (get, _) in _GENERATORS.items():
        if module := sys.modules.get(name):
            states[name] = get(module)
    return states


def restore(states: States) -> None:
    global _independent_in
    _independent_in = None
    for name, packed in states.items():
        if module := sys.modules.get(name):
            _GENERATORS[name][1](module, packed)
        else:
            if name not in _waiting:
                _watcher.after_import(name, lambda name=name: _catch_up(name))  # type: ignore[misc]
            _waiting[name] = packed


def _catch_up(name: str) -> None:
    if (packed := _waiting.pop(name, None)) is not None:
        _GENERATORS[name][1](sys.modules[name], packed)
    if not _waiting:
        _watcher.clear()


def make_independent(*, afresh: bool = False) -> None:
    """Make sure that no other process draws the same numbers as this one."""
    global _independent_in
    if _independent_in == os.getpid() and not afresh:
        return
    _waiting.clear()
    _watcher.clear()
    random.seed()
    if module := sys.modules.get("numpy.random"):
        module.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    _independent_in = None if afresh else os.getpid()
