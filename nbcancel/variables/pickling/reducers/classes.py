"""Classes that cannot be imported. Each has a token, so a process holds one copy of it at most.

A copy is a clone: neither the class statement nor its metaclass runs again.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import sys
import types
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

from nbcancel.variables.objects import HEAP_TYPE, IMMUTABLE_TYPE, is_native

from .functions import annotations_of, is_importable
from .sides import RECEIVER, BasePacker, Receiver, Reduced

_MADE_WITH_THE_CLASS = {"__dict__", "__weakref__", "_abc_impl", "__slots__", "__slotnames__"}
_MADE_WITH_THE_CLASS |= {"__annotate_func__", "__annotations_cache__"}  # for lazy annotations

_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
#: Classes whose attributes are still on their way, with the enum members made meanwhile.
_unfinished: weakref.WeakKeyDictionary[type, dict[Any, Any]] = weakref.WeakKeyDictionary()


def goes_by_value(cls: type) -> bool:
    flags = cls.__flags__
    return bool(flags & HEAP_TYPE) and not flags & IMMUTABLE_TYPE and not is_importable(cls)


def attributes_of(cls: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in _MADE_WITH_THE_CLASS
        and not (isinstance(value, types.MemberDescriptorType) and value.__objclass__ is cls)
    }


def reduce_class(packer: BasePacker, cls: type) -> Reduced | Any:
    if not goes_by_value(cls) or (is_native(cls) and not issubclass(cls, enum.Enum)):
        return packer.reduce_as_cloudpickle(cls) if cls.__module__ == "builtins" else NotImplemented
    if (token := _tokens.get(cls)) is None:
        token = _tokens[cls] = uuid.uuid4().hex
        _by_token[token] = cls
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    body |= {name: vars(cls)[name] for name in ("__slots__", "__orig_bases__") if name in vars(cls)}
    attributes = attributes_of(cls)
    if sys.version_info >= (3, 14) and (annotated := annotations_of(cls)):
        attributes["__annotations__"] = annotated
    arguments = (token, type(cls), cls.__name__, cls.__bases__, body)
    is_abstract = isinstance(cls, abc.ABCMeta) and hasattr(abc, "_get_dump")
    registered = abc._get_dump(cls)[0] if is_abstract else ()  # type: ignore[attr-defined]
    virtual_subclasses = [found for reference in registered if (found := reference())]
    return _class, arguments, (RECEIVER, attributes, virtual_subclasses), None, None, _fill


def _class(token: str, meta: Any, name: str, bases: tuple[type, ...], body: Any) -> type:
    if (cls := _by_token.get(token)) is None:
        native = next(base for base in meta.__mro__ if base is abc.ABCMeta or is_native(base))
        with _without_subclass_hooks(bases):
            cls = _by_token[token] = native.__new__(meta, name, bases, dict(body))
        _tokens[cls] = token
        _unfinished[cls] = {}
    return cls


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """The notebook's hooks have run for the original, and what they did travels as data."""
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if ancestor in _tokens and "__init_subclass__" in vars(ancestor)
    }
    try:
        for ancestor in hooks:
            type.__delattr__(ancestor, "__init_subclass__")
        yield
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def _fill(cls: Any, state: tuple[Receiver, dict[str, Any], list[type]]) -> None:
    receiver, attributes, virtual_subclasses = state
    if _unfinished.pop(cls, None) is None and not receiver.is_worker:
        return
    set_attributes(cls, attributes)
    for subclass in virtual_subclasses:
        cls.register(subclass)


def set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    present = attributes_of(cls)
    for name in present.keys() - attributes.keys() - {"__doc__", "__module__"}:
        type.__delattr__(cls, name)
    for name, value in attributes.items():
        if name not in present or present[name] is not value:
            type.__setattr__(cls, name, value)


def reduce_member(packer: BasePacker, member: enum.Enum) -> Reduced | Any:
    cls = type(member)
    if not goes_by_value(cls):
        return NotImplemented
    native = next(base for base in cls.__mro__ if not base.__flags__ & HEAP_TYPE)
    content = native.__getnewargs__(member) if hasattr(native, "__getnewargs__") else ()
    arguments = (cls, member.name, member.value, native, content)
    return _member, arguments, dict(vars(member)), None, None, _fill_member


def _member(cls: Any, name: str | None, value: Any, native: Any, content: Any) -> Any:
    if (made := _unfinished.get(cls)) is None:
        return cls[name] if name in cls.__members__ else cls(value)
    key = name or value
    if key not in made:
        made[key] = member = native.__new__(cls, *content)
        vars(member).update(_name_=name, _value_=value)  # enough to be hashed
    return made[key]


def _fill_member(member: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        vars(member).setdefault(name, value)
