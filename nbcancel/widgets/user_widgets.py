"""The user's own widgets, after a recovery. The private names that this takes are here.

Invariant: each keeps its comm, so that its views on the page stay, and shows the kernel's values.
Only those that the abandoned cell has changed are sent again, as a notebook may have thousands.
"""

from __future__ import annotations

import functools
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import ipywidgets
import traitlets

from nbcancel._util import Loss, Participant, Patches, Recovery, Stage, suppress_and_log
from nbcancel.cancel import transparent
from nbcancel.kernel import private_names, versions

from .canvas import reopen

_NOTE_BYTES = 1 << 20
_CHANGED, _CLOSED, _OUTPUT = "changed:", "closed:", "output:"
_HANDLERS = ("_trait_notifiers", "_trait_validators")


class UserWidgets(Participant):
    """All open widgets but those for which ``is_ours`` holds."""

    stage, second_stage = Stage.LOCKS, Stage.NOTEBOOK

    def __init__(self, is_ours: Callable[[str], bool], patches: Patches) -> None:
        self._is_ours = is_ours
        _, self._open, _ = private_names.widget_internals(ipywidgets.widgets.widget)
        # What the running cell has done to which widget, in memory that its snapshot shares.
        self._notes = mmap.mmap(-1, _NOTE_BYTES)
        self._noted: set[str] | None = None
        self._orphans: list[Any] = []
        for name, deed in (("send_state", _CHANGED), ("close", _CLOSED)):
            patches.replace(
                ipywidgets.Widget, name, self._noting(getattr(ipywidgets.Widget, name), deed)
            )

    def before_snapshot(self) -> set[int]:
        self._notes.seek(0)
        self._notes[0], self._noted = 0, set()
        return set()

    def after_snapshot(self) -> None:
        self._noted = None

    def after_fork(self, is_snapshot: bool) -> None:
        self._noted = None

    def losses(self, recovery: Recovery) -> list[Loss]:
        notes = self._read(recovery)
        closed = (each for key, each in self._users().items() if _CLOSED + key in notes)
        return [Loss("its views, which the cell closed", "Display it again.", w) for w in closed]

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        return {ipywidgets.Widget: _reduce}

    def unnamed_values(self, recovery: Recovery) -> dict[str, object]:
        """Such as those of ``interact``. One that is a part of another comes with that."""
        users = self._users()
        held = (value for widget in users.values() for value in widget._trait_values.values())
        parts = {id(part) for value in held for part in _items(value)}
        whole = {key: each for key, each in users.items() if id(each) not in parts}
        return {f"the {type(each).__name__} widget {key[:8]}": each for key, each in whole.items()}

    def before_recovery(self, recovery: Recovery) -> None:
        recovery.carried["widgets"] = self._read(recovery)

    def after_recovery(self, recovery: Recovery) -> None:
        notes = recovery.carried.get("widgets", ()) if recovery.restarts else self._read(recovery)
        # An Output that the cell had made would capture each complaint that it is unknown.
        outputs = {note.removeprefix(_OUTPUT) for note in notes if note.startswith(_OUTPUT)}
        if recovery.restarts or recovery.stage is Stage.LOCKS:  # before any message is read
            unknown = outputs - self._open.keys()
            self._orphans = [reopen(key) for key in unknown if _CLOSED + key not in notes]
        if recovery.stage is Stage.LOCKS:
            return
        while self._orphans:
            self._orphans.pop().send({"method": "update", "state": {"msg_id": ""}})
        for key, widget in self._users().items():  # oldest first, as one may hold earlier ones
            with suppress_and_log():
                if _CLOSED + key in notes:
                    versions.mute(widget.comm)
                    widget.comm.close()
                    widget.comm = None
                    widget.open()
                elif _CHANGED + key in notes:
                    widget.send_state()

    def _users(self) -> dict[str, Any]:
        return {key: each for key, each in self._open.copy().items() if not self._is_ours(key)}

    def _read(self, recovery: Recovery) -> set[str]:
        text = self._notes[: self._notes.find(b"\0", 0)] if recovery.from_snapshot else b""
        return set(text.decode().split("\n"))

    def _noting(self, stock: Callable[..., Any], deed: str) -> Callable[..., Any]:
        @functools.wraps(stock)
        @transparent
        def note_and_do(widget: Any, *args: Any, **kwargs: Any) -> Any:
            key = vars(widget).get("_model_id")
            if key and (noted := self._noted) is not None and deed + key not in noted:
                self._note(deed + key, noted)
                if isinstance(widget, ipywidgets.Output):
                    self._note(_OUTPUT + key, noted)
            return stock(widget, *args, **kwargs)

        return note_and_do

    def _note(self, note: str, noted: set[str]) -> None:
        noted.add(note)
        if self._notes.tell() + len(line := f"{note}\n".encode()) < _NOTE_BYTES:
            self._notes.write(line)
            self._notes[self._notes.tell()] = 0


def _items(value: object) -> Any:
    return value if type(value) in (list, tuple) else [value]


def _reduce(widget: Any) -> Any:
    """traitlets would leave out the observers, and pickle the comm with the whole kernel."""
    own = {k: v for k, v in vars(widget).items() if type(v) not in weakref.ProxyTypes}
    state = {name: value for name, value in own.items() if name not in _HANDLERS}
    state["_trait_values"] = {**widget._trait_values, "comm": None}
    observers = [
        (
            handler,
            None if trait is traitlets.All else trait,
            None if kind is traitlets.All else kind,
        )
        for trait, by_kind in widget._trait_notifiers.items()
        for kind, handlers in by_kind.items()
        for handler in handlers
        if not isinstance(handler, traitlets.EventHandler)  # those come with the class
    ]
    described = state, observers, widget.comm and widget.model_id
    return _blank, (type(widget),), described, None, None, _restore


def _blank(kind: Any) -> Any:
    return kind.__new__(kind)


def _restore(widget: Any, described: tuple[dict[str, Any], list[Any], str | None]) -> None:
    state, observers, comm_id = described
    vars(widget).update(state)
    if comm_id:
        widget.comm = reopen(comm_id)
    for handler, trait, kind in observers:
        by_kind = widget._trait_notifiers.setdefault(trait or traitlets.All, {})
        by_kind.setdefault(kind or traitlets.All, []).append(handler)
