"""The setup of ``logging``: levels, filters, and the handlers that the notebook added."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import sys
import weakref
from typing import Any

from nbcancel.variables.modules import origins
from nbcancel.variables.modules.paths import ABSENT

from .library import Library, Reach

_UNSET = (logging.NOTSET, True, False)

#: Each process gets its own of these, as it imports their library.
made_by_libraries: weakref.WeakSet[logging.Handler] = weakref.WeakSet()


def _loggers() -> list[logging.Logger]:
    """Without the placeholders. PyTorch alone has hundreds, and each step looks at them."""
    known: list[Any] = [logging.root, *logging.root.manager.loggerDict.values()]
    return list(itertools.compress(known, map(hasattr, known, itertools.repeat("level"))))


def handlers() -> set[logging.Handler]:
    return {handler for logger in _loggers() for handler in logger.handlers}


def guess_those_made_by_libraries() -> None:
    """For the handlers that were added before anybody was looking."""
    for logger in _loggers():
        if logger.name == "IPKernelApp" or origins.is_library(origins.package_of(logger.name)):
            made_by_libraries.update(
                handler
                for handler in logger.handlers
                if not isinstance(handler, logging.FileHandler)
                and not origins.was_written_by_user(handler)
            )


def _read_levels(_: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"disable": logging.root.manager.disable}
    found["level names"] = tuple(logging.getLevelNamesMapping().items())
    for logger in _loggers():
        if (level := (logger.level, logger.propagate, logger.disabled)) != _UNSET:
            found[f"level of {logger.name}"] = level
        if logger.filters and (own := _users_filters(logger)):
            found[f"filters of {logger.name}"] = own
    return found


def _users_filters(logger: logging.Logger) -> tuple[Any, ...]:
    is_users = origins.was_written_by_user
    return tuple(each for each in logger.filters if type(each) is logging.Filter or is_users(each))


def _write_level(_: Any, key: str, value: Any) -> None:
    what, _, name = key.partition(" of ")
    if what == "disable":
        logging.disable(value)
    elif what == "level names":
        for name, level in dict(value - logging.getLevelNamesMapping().items()).items():
            logging.addLevelName(level, name)
    elif what == "level":
        logger = logging.getLogger(name)
        level, logger.propagate, logger.disabled = _UNSET if value is ABSENT else value
        logger.setLevel(level)
    else:
        logger = logging.getLogger(name)
        others = [each for each in logger.filters if each not in _users_filters(logger)]
        logger.filters = [*others, *(() if value is ABSENT else value)]


def _notebooks(logger: logging.Logger, to_files: bool) -> tuple[logging.Handler, ...]:
    return tuple(
        handler
        for handler in logger.handlers
        if handler not in made_by_libraries
        and type(handler) is not logging.NullHandler
        and isinstance(handler, logging.FileHandler) == to_files
    )


def _read_handlers(to_files: bool, _: Any) -> dict[str, Any]:
    theirs = set(made_by_libraries)
    loggers = (each for each in _loggers() if each.handlers and not theirs >= {*each.handlers})
    found = {each.name: _notebooks(each, to_files) for each in loggers}
    return {name: own for name, own in found.items() if own}


def _write_handlers(to_files: bool, _: Any, name: str, value: Any) -> None:
    logger, wanted = logging.getLogger(name), () if value is ABSENT else value
    for handler in _notebooks(logger, to_files):
        if handler not in wanted:
            logger.removeHandler(handler)
            if to_files:
                handler.close()
    for handler in wanted:
        logger.addHandler(handler)


def reduce_handler(packer: object, handler: logging.Handler) -> Any:
    """The copy gets a lock of its own, and opens its file again to append to it."""
    cls: Any = type(handler)
    if cls.__reduce__ is not object.__reduce__ or cls.__getstate__ is not object.__getstate__:
        return NotImplemented
    closed = {}
    if isinstance(handler, logging.FileHandler):
        _append_from_now_on(handler)
        closed = {"stream": None}
    state = {name: value for name, value in vars(handler).items() if name != "lock"} | closed
    return _handler, (cls,), state


def _append_from_now_on(handler: logging.FileHandler) -> None:
    """Or the original would write over the lines that its copy has added."""
    if "w" not in handler.mode:
        return
    handler.mode = handler.mode.replace("w", "a")
    if handler.stream is None and handler.delay:
        with contextlib.suppress(OSError):
            os.truncate(handler.baseFilename, 0)
    elif handler.stream is not None and sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # a snapshot has let go of the file, and never writes
            flags = fcntl.fcntl(handler.stream, fcntl.F_GETFL)
            fcntl.fcntl(handler.stream, fcntl.F_SETFL, flags | os.O_APPEND)


def _handler(cls: Any) -> Any:
    handler = cls.__new__(cls)
    logging.Handler.__init__(handler)
    return handler


def _of_handlers(to_files: bool, reach: Reach) -> Library:
    read = functools.partial(_read_handlers, to_files)
    return Library("logging", read, functools.partial(_write_handlers, to_files), reach)


LIBRARIES = {
    "logging": Library("logging", _read_levels, _write_level),
    "the log handlers of": _of_handlers(False, Reach.FAR),
    "the log files of": _of_handlers(True, Reach.NEAR),
}
