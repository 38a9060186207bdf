"""Settings that change how output looks, which a cell expects to hold wherever it runs."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import xxhash

from ...adapters.imports import ImportWatcher

_PANDAS_OPTIONS = (
    *("display.colheader_justify", "display.expand_frame_repr", "display.float_format"),
    *("display.max_columns", "display.max_colwidth", "display.max_info_columns"),
    *("display.max_rows", "display.max_seq_items", "display.min_rows", "display.precision"),
    *("display.notebook_repr_html", "display.show_dimensions", "display.width"),
    *("mode.chained_assignment", "plotting.backend"),
)


def _read_matplotlib(matplotlib: Any) -> object:
    # Reading "backend" the usual way would choose one.
    return {k: v for k, v in dict.items(matplotlib.rcParams) if k not in ("backend", "interactive")}


def _write_numpy(numpy: Any, state: Any) -> None:
    numpy.set_printoptions(**state[0])
    numpy.seterr(**state[1])


def _write_pandas(pandas: Any, options: Any) -> None:
    for name, value in options.items():
        pandas.set_option(name, value)


def _read_warnings(module: Any) -> object:
    # A category travels as its name, so that a filter imports no library.
    return [
        (action, message, (category.__module__, category.__name__), where, line)
        for action, message, category, where, line in module.filters
    ]


def _write_warnings(_: Any, filters: Any) -> None:
    warnings.resetwarnings()
    for action, message, (home, name), module, line in filters:
        if category := getattr(sys.modules.get(home), name, None):
            warnings.filters.append((action, message, category, module, line))  # type: ignore[attr-defined]


_LIBRARIES: dict[str, tuple[Callable[[Any], object], Callable[[Any, Any], object]]] = {
    "matplotlib": (_read_matplotlib, lambda matplotlib, state: matplotlib.rcParams.update(state)),
    "numpy": (lambda numpy: (numpy.get_printoptions(), numpy.geterr()), _write_numpy),
    "pandas": (lambda pandas: {n: pandas.get_option(n) for n in _PANDAS_OPTIONS}, _write_pandas),
    "sklearn": (lambda sk: sk.get_config(), lambda sk, state: sk.set_config(**state)),
    "warnings": (_read_warnings, _write_warnings),
}

_watcher = ImportWatcher()
_waiting: dict[str, bytes] = {}


def read() -> dict[str, bytes]:
    """The settings of the libraries that are imported, or that wait for their import."""
    settings = dict(_waiting)
    for name, (read_one, _) in _LIBRARIES.items():
        if module := sys.modules.get(name):
            with contextlib.suppress(Exception):  # half imported, or holding what cannot travel
                settings[name] = cloudpickle.dumps(read_one(module))
    return settings


def version(settings: dict[str, bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(settings.values()))


def write(settings: dict[str, bytes]) -> None:
    """Apply them now, or when their library is imported."""
    for name, state in settings.items():
        waits_already = name in _waiting
        _waiting[name] = state
        if name in sys.modules:
            _write_waiting(name)
        elif not waits_already:
            _watcher.after_import(name, lambda name=name: _write_waiting(name))  # type: ignore[misc]


def forget() -> None:
    _waiting.clear()
    _watcher.clear()


def _write_waiting(name: str) -> None:
    if state := _waiting.pop(name, None):
        try:
            _LIBRARIES[name][1](sys.modules[name], pickle.loads(state))
        except Exception as error:
            print(f"nbcancel: the settings of {name} did not carry over ({error})", file=sys.stderr)
