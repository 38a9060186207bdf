"""Checks arrays and models that go through their library's own pickling.

That can quietly load something else: JAX cuts 64-bit numbers down to 32, and a Keras model forgets
how far its dropout has got. Plain arrays and CPU tensors need no check, as their bytes are copied.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

import xxhash

from nbcancel.adapters import runtimes
from nbcancel.variables.objects import set_state

from .sides import BasePacker, Reduced


def is_array(cls: type) -> bool:
    """Whether it is the array of a framework other than PyTorch."""
    jax, tf, cupy = map(sys.modules.get, ("jax", "tensorflow", "cupy"))
    kinds = [getattr(jax, "Array", ()), getattr(cupy, "ndarray", ())]
    kinds += [getattr(tf, name, ()) for name in ("Tensor", "Variable")]
    return issubclass(cls, tuple(kinds))


def reduce_array(packer: BasePacker, array: Any) -> Reduced | Any:
    return _reduce_then(packer, array, _check, _fingerprint)


def reduce_keras(packer: BasePacker, model: Any) -> Reduced | Any:
    def numbers(model: Any) -> list[Any]:
        return [variable.numpy() for variable in _seed_states(model)]

    return _reduce_then(packer, model, _set_seed_states, numbers)


def _reduce_then(packer: BasePacker, value: Any, then: Any, take: Any) -> Reduced | Any:
    """The value's own pickling, followed on the other side by ``then(copy, take(value))``."""
    if not packer.is_for_sending or type(value) in packer.dispatch_table:
        return NotImplemented
    build, arguments, state, items, pairs, setter = (*value.__reduce_ex__(5), *[None] * 4)[:6]
    return build, arguments, (state, setter, then, take(value)), items, pairs, _finish


def _finish(value: Any, parts: tuple[Any, Any, Any, Any]) -> None:
    state, setter, then, taken = parts
    if state is not None:
        set_state(value, state, setter)
    then(value, taken)


def _fingerprint(array: Any) -> tuple[str, bytes | None]:
    """Its type and shape in words, and a digest of its bytes if it has any."""
    import numpy

    dtype, data = array.dtype, None
    if isinstance(array, numpy.ndarray):  # pickle may swap its bytes
        data = numpy.asarray(array, dtype := dtype.newbyteorder("="))
    elif (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        if array.is_nested:
            return str(dtype), None
        is_dense = array.layout is torch.strided and not (array.is_quantized or array.is_meta)
        if is_dense and type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            plain = array.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
            data = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
    else:
        data = numpy.asarray(runtimes.to_host(array))
    words = f"{getattr(dtype, 'name', dtype)}{list(array.shape)}"
    if data is None or data.dtype.hasobject or data.dtype.names or not data.nbytes:
        return words, None
    return words, xxhash.xxh3_128_digest(numpy.ascontiguousarray(data).reshape(-1).view("u1").data)


def _check(array: Any, expected: tuple[str, bytes | None]) -> None:
    words, digest = _fingerprint(array)
    if words != expected[0]:
        raise pickle.UnpicklingError(f"an array of {expected[0]} would load as {words}")
    if digest != expected[1]:
        raise pickle.UnpicklingError(f"an array of {words} would load with other numbers")


def _seed_states(model: Any) -> list[Any]:
    return [v for v in model.variables if v.name.startswith("seed_generator_state")]


def _set_seed_states(model: Any, numbers: list[Any]) -> None:
    for variable, state in zip(_seed_states(model), numbers, strict=True):
        variable.assign(state)
