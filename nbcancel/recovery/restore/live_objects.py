"""Finds the live objects that a recovery must act on, wherever the user keeps them."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbcancel._util import Loss, Recovery
from nbcancel.cancel import DeviceLost
from nbcancel.variables import used_names

_DEPTH = 12  # an attribute may be two steps away, by way of its owner's dict
_MOST_REACHED = 10_000
_MOST_ITEMS = 1000
_DEAD_ENDS = (type, types.ModuleType, types.FrameType, types.CodeType, types.TracebackType)
_CLOSED_MODULES = (
    # These lead to everything.
    *("IPython.", "ipykernel.", "jupyter_client.", "logging", "nbcancel", "traitlets."),
    # These replace a connection or a worker that is gone.
    *("sqlalchemy.pool.impl", "urllib3.connectionpool", "httpcore", "py4j.", "aiohttp.connector"),
    *("multiprocessing.managers", "multiprocessing.pool", "concurrent.futures.", "asyncio.unix_"),
)
_USES = "call contains enter getitem iter len next setitem"


def imported(*names: str) -> list[Any]:
    """Those of the classes, each given as "module:name", that have been imported."""
    places = (name.split(":") for name in names)
    found = (getattr(sys.modules.get(home), "__dict__", {}).get(name) for home, name in places)
    return [kind for kind in found if kind]


def find(recovery: Recovery, *kinds: Any) -> list[Any]:
    """The objects of these classes, or of those that are named as for ``imported``.

    The search is slow, so it is made once. It reads no attribute, as proxies act on that.
    """
    wanted = tuple(k for kind in kinds for k in (imported(kind) if type(kind) is str else [kind]))
    if not wanted:
        return []
    if not recovery.objects:
        by_type = collections.defaultdict(list)
        for each in gc.get_objects():
            by_type[type(each)].append(each)
        for kind, found in by_type.items():
            for base in type.mro(kind):
                recovery.objects.setdefault(id(base), []).append(found)
    lists = {id(found): found for base in wanted for found in recovery.objects.get(id(base), ())}
    return [each for found in lists.values() for each in found]


def _derives(kind: type, bases: tuple[type, ...]) -> bool:
    return any(base is wanted for base in type.mro(kind) for wanted in bases)


def reach(
    roots: Iterable[object],
    *,
    follows_code: bool = False,
    classes: bool = False,
    only: tuple[str, ...] = ("",),
    but: Iterable[object] = (),
) -> dict[int, Any]:
    """By id, the roots and what they hold, nearest first and within bounds.

    With ``follows_code`` a function of the notebook leads to the variables that it names. With
    that or ``classes``, an object of the notebook's leads to its class's attributes. It looks
    ``only`` into objects whose modules' names begin so, and into none of ``but``.
    """
    reached = {id(each): each for each in but}
    level = list(roots)
    for _ in range(_DEPTH):
        new, level = level, []
        for each in new:
            if id(each) not in reached and len(reached) < _MOST_REACHED:
                reached[id(each)] = each
                if str(type(each).__module__).startswith(only):
                    level += _held_by(each, follows_code, classes or follows_code)
    return reached


def reach_from(namespace: dict[str, Any], *kinds: Any) -> list[Any]:
    """What the variables lead to, each within bounds of its own. As for ``find``, or all."""
    wanted = tuple(imported(*kinds))
    if kinds and not wanted:
        return []
    found = {
        key: each for value in list(namespace.values()) for key, each in reach([value]).items()
    }
    return [each for each in found.values() if not kinds or _derives(type(each), wanted)]


def _held_by(value: Any, follows_code: bool, classes: bool) -> list[object]:
    kind = type(value)
    if kind is types.FunctionType:
        held, scope = [value.__closure__, value.__defaults__], value.__globals__
        if follows_code and scope.get("__name__") == "__main__":
            held += map(scope.get, used_names.of_function(value.__code__).reads)
    elif kind in (list, tuple, set, dict):
        is_module = kind is dict and "__builtins__" in value
        items = () if is_module else value.values() if kind is dict else value
        held = list(itertools.islice(items, _MOST_ITEMS))
    elif classes and issubclass(kind, type):
        notebooks = (base for base in value.__mro__ if base.__module__ == "__main__")
        held = [each for base in notebooks for each in vars(base).values()]
    elif issubclass(kind, _DEAD_ENDS) or _is_closed(kind):
        held = []
    else:
        held = gc.get_referents(value)[:_MOST_ITEMS]
        if classes and kind.__module__ == "__main__":
            held.append(kind)
    return [each for each in held if type(each) not in (str, int, float, bytes, type(None))]


def _is_closed(kind: type) -> bool:
    """A host's own kernel, shell or application leads to everything, as the stock one does."""
    is_kernels = any(str(base.__module__).startswith("ipykernel.") for base in kind.__mro__)
    return is_kernels or str(kind.__module__).startswith(_CLOSED_MODULES)


def replace(namespace: dict[str, Any], old: object, new: object) -> None:
    """In the variables, and in the lists, dicts and notebook's objects that they lead to."""
    for holder in map(contents_of, [namespace, *reach_from(namespace)]):
        pairs = holder.items() if type(holder) is dict else enumerate(holder or ())
        for key in [key for key, value in pairs if value is old]:
            holder[key] = new


def contents_of(holder: Any) -> Any:
    """The dict or list in which ``replace`` would act, if it has one."""
    if type(holder).__module__ == "__main__":
        return getattr(holder, "__dict__", None)
    return holder if type(holder) in (dict, list) else None


def before_next_use(thing: Any, action: Callable[[], object]) -> None:
    """Have ``action()`` called before the object is next used, and again until it succeeds."""
    kind: Any = type(thing)

    def act() -> None:
        object.__setattr__(thing, "__class__", kind)
        try:
            action()
        except BaseException:
            object.__setattr__(thing, "__class__", waiting)
            raise

    def get(self: Any, name: str) -> Any:
        # Methods and properties. A library may look at the plain data of all its objects.
        if not name.startswith("_") and hasattr(inspect.getattr_static(kind, name, 0), "__get__"):
            act()
        return kind.__getattribute__(self, name)

    def acting_first(name: str) -> Callable[..., Any]:
        def use(self: Any, *args: Any, **kwargs: Any) -> Any:
            act()
            return getattr(kind, name)(self, *args, **kwargs)

        return use

    uses = [name for use in _USES.split() if hasattr(kind, name := f"__{use}__")]
    members = {name: acting_first(name) for name in uses}
    members |= {"__getattribute__": get, "__repr__": object.__repr__, "__del__": lambda self: None}
    waiting = type(kind)(kind.__name__, (kind,), {**members, "__slots__": ()})
    waiting.__module__ = kind.__module__
    object.__setattr__(thing, "__class__", waiting)


def disable(loss: Loss) -> None:
    """Have each use of the lost object raise, in place of hanging or doing harm."""

    def refuse(*args: object) -> None:
        raise DeviceLost(
            f"not kept through a force, a crash or a reset: {loss.what}. {loss.remedy}".strip()
        )

    with contextlib.suppress(TypeError):  # a native class, which has to be closed instead
        before_next_use(loss.thing, refuse)
        setattr(type(loss.thing), "__reduce_ex__", refuse)  # noqa: B010


def refusing(why: str) -> Callable[..., Any]:
    """A reducer that loses each value, for this reason."""

    def refuse(*args: object) -> Any:
        raise pickle.PicklingError(why)

    return refuse


def reduce_to_blank(thing: object, what: str) -> Any:
    """For an object that is of no more use: it arrives empty, and each use raises."""
    return _blank, (type(thing) if vars(thing) else type(thing).__base__, what)


def _blank(kind: type, what: str) -> object:
    thing: object = object.__new__(kind)
    disable(Loss(what, "Make it again.", thing))
    return thing
