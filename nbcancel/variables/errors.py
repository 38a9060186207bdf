"""Carries an exception to another process, with its type, causes, notes and source lines.

Packing never fails, nor does unpacking: a part that cannot travel is replaced by its text.
"""

from __future__ import annotations

import ast
import builtins
import linecache
import traceback
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

from nbcancel._util import suppress_and_log
from nbcancel.cancel import is_ours

from . import functions
from .namespace import worker_namespace
from .packing import Packer, Pickled, Unpacker, main_namespace
from .receiver import Receiver
from .reducers import rebuild_exception

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_LONGEST_CHAIN = 200


class _Frame(NamedTuple):
    filename: str
    line: int
    function: str
    first_line: int
    module: str


class _Link(NamedTuple):
    """One exception. Numbers are positions in the list of links."""

    #: Ways to rebuild it, best first: itself, then its class, arguments and attributes.
    attempts: list[Pickled]
    #: Its class's module and name, its nearest built-in base, and its message.
    outline: tuple[str, str, str, str]
    frames: list[_Frame]
    cause: int | None
    context: int | None
    suppress_context: bool
    members: list[int]
    notes: list[str]


class PackedError(NamedTuple):
    links: list[_Link]
    sources: dict[str, Any]


def pack_error(error: BaseException) -> PackedError:
    errors = [error]

    def number(other: BaseException | None) -> int | None:
        if other is None:
            return None
        for position, known in enumerate(errors):
            if known is other:
                return position
        if len(errors) >= _LONGEST_CHAIN:
            return None
        errors.append(other)
        return len(errors) - 1

    links = []
    for current in errors:  # grows meanwhile
        cls = type(current)
        base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        frames = [
            _Frame(
                code.co_filename,
                line or 0,
                code.co_name,
                code.co_firstlineno,
                str(frame.f_globals.get("__name__")),
            )
            for frame, line in traceback.walk_tb(current.__traceback__)
            if not is_ours(frame) and (code := frame.f_code)
        ]
        links.append(
            _Link(
                _attempts(current),
                (cls.__module__, cls.__name__, base.__name__, _text(current, str)),
                frames,
                number(current.__cause__),
                number(current.__context__),
                current.__suppress_context__,
                [found for member in members if (found := number(member)) is not None],
                [_text(note, str) for note in getattr(current, "__notes__", ())],
            )
        )
    filenames = {frame.filename for link in links for frame in link.frames}
    return PackedError(links, functions.sources_of(filenames))


def _text(value: Any, convert: Any = repr) -> str:
    try:
        return str(convert(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _pack(value: Any) -> Pickled | None:
    packer = Packer(worker_namespace(), is_outbound=False, keeps_views=False)
    try:
        packer.dump(value)
    except Exception:
        return None
    return packer.seal()


def _attempts(error: BaseException) -> list[Pickled]:
    def portable(value: Any) -> Any:
        return value if _pack(value) else _text(value)

    attributes = {name: portable(value) for name, value in vars(error).items()}
    # An OSError's `args` lack its file names.
    arguments = OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args
    parts = (type(error), tuple(map(portable, arguments)), attributes)
    return [parcel for parcel in (_pack(error), _pack(parts)) if parcel]


def unpack_error(packed: PackedError) -> BaseException:
    linecache.cache.update(packed.sources)
    errors = [_rebuild(link) for link in packed.links]
    for position, link in reversed(list(enumerate(packed.links))):
        group = errors[position]
        if link.members and isinstance(group, BaseExceptionGroup):
            # Its own copies of the members have no tracebacks.
            for member, number in zip(group.exceptions, link.members, strict=False):
                errors[number] = member
    for error, link in zip(errors, packed.links, strict=True):
        # A frozen dataclass refuses plain assignment.
        assign = BaseException.__setattr__
        assign(error, "__cause__", None if link.cause is None else errors[link.cause])
        assign(error, "__context__", None if link.context is None else errors[link.context])
        assign(error, "__suppress_context__", link.suppress_context)
        error.with_traceback(_traceback(link.frames))
        if link.notes:
            vars(error)["__notes__"] = link.notes
    return errors[0]


def _rebuild(link: _Link) -> BaseException:
    for parcel in link.attempts:
        with suppress_and_log():
            loaded = Unpacker(parcel, Receiver(main_namespace(), is_worker=False)).load()
            if isinstance(loaded, BaseException):
                return loaded
            cls, arguments, attributes = loaded
            error = rebuild_exception(cls, arguments)
            vars(error).update(attributes)
            return error
    module, name, base_name, message = link.outline
    base = getattr(builtins, base_name, Exception)
    body = {"__module__": module, "__str__": lambda self: message}
    bases = (Exception if issubclass(base, BaseExceptionGroup) else base,)
    return rebuild_exception(type(name, bases, body), (message,))


def _traceback(frames: list[_Frame]) -> TracebackType | None:
    entry = None
    for frame in reversed(frames):
        stand_in = _stand_in(frame)
        entry = TracebackType(entry, stand_in, stand_in.f_lasti, frame.line)
    return entry


def _stand_in(frame: _Frame) -> FrameType:
    """A generator's frame, as that has no caller whose variables it would keep alive."""
    if frame.function in _COMPREHENSIONS:  # `inspect` would seek its `def`, and show that
        frame = frame._replace(function="<module>", first_line=1)
    scope: dict[str, Any] = {}
    tree = ast.parse("def stand_in():" + "\n" * max(frame.line - frame.first_line, 0) + " yield")
    for node in ast.walk(tree):  # its columns say nothing about the real line's
        vars(node).update(col_offset=-1, end_col_offset=-1)
    exec(compile(tree, "<stand-in>", "exec"), scope)
    code = scope["stand_in"].__code__.replace(
        co_filename=frame.filename,
        co_name=frame.function,
        co_qualname=frame.function,
        co_firstlineno=frame.first_line,
    )
    generator = FunctionType(code, {"__name__": frame.module})()
    next(generator)
    made: FrameType = generator.gi_frame
    return made
