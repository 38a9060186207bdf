"""A shortcut for calls that need nothing but a function and plain arguments."""

from __future__ import annotations

import functools
import pickle
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from . import functions, usage
from .namespace import worker_namespace
from .packing import Packer, Unpacker
from .receiver import Receiver
from .residents import ATOMS


def pack(fn: Any, args: tuple[Any, ...], namespace: dict[str, Any]) -> tuple[Any, ...] | None:
    """None if the call is not that simple."""
    if not ATOMS.issuperset(map(type, args)):
        return None
    if type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType:
        return pickle.dumps(fn), None, args
    if type(fn) is not FunctionType:
        return None
    if fn.__globals__ is not namespace:
        return (pickle.dumps(fn), None, args) if functions.is_importable(fn) else None
    if fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__ or vars(fn):
        return None
    code = fn.__code__
    reads = usage.of_function(code).reads
    if functions.annotations_of(fn) or not namespace.keys().isdisjoint(reads):
        return None
    return _pack_bare(code, id(code), fn.__name__, fn.__qualname__), tuple(reads), args


@functools.lru_cache(maxsize=256)
def _pack_bare(code: CodeType, identity: int, name: str, qualname: str) -> bytes:
    namespace = {"__name__": "__main__"}
    function = FunctionType(code, namespace, name)
    function.__qualname__ = qualname
    packer = Packer(namespace, is_outbound=True, keeps_views=False)
    packer.dump(function)
    return pickle.dumps(packer.seal(), 5)


@functools.lru_cache(maxsize=256)
def _load_bare(packed: bytes) -> Any:
    return Unpacker(pickle.loads(packed), Receiver(worker_namespace(), is_worker=True)).load()


def unpack(packed: bytes, absent: tuple[str, ...] | None, args: Any) -> tuple[Any, Any]:
    if absent is None:
        return pickle.loads(packed), args
    namespace = worker_namespace()
    for name in absent:
        namespace.pop(name, None)
    return _load_bare(packed), args
