"""Makes, changes and closes our widgets, at a pace that a slow connection can take.

Invariant: a widget that is open in the front end is listed in memory that snapshots share, so that
whichever process goes on after a force can close what the abandoned one had drawn.
"""

from __future__ import annotations

import contextlib
import html
import itertools
import mmap
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from typing import Any

import ipywidgets
from IPython import get_ipython

from nbcancel._util import RateLimit
from nbcancel.kernel import versions
from nbcancel.kernel.application import BUTTON_PREFIX
from nbcancel.kernel.buttons.clicks import ClickRouter

_ID_BYTES = 16384


class Canvas:
    """Owns all of our widgets. One thread at a time may use it."""

    def __init__(self, router: ClickRouter) -> None:
        #: Once it is set, nothing waits its turn any longer.
        self.closing = threading.Event()
        self.router = router
        #: Told the id of a step, and the comm of a button that cancels it.
        self.on_step_button: Callable[[int, str], None] = lambda step_id, comm_id: None
        router.answer_for(ipywidgets.widgets.widget)
        self._open: dict[str, Any] = {}
        self._shared: dict[str, Any] = {}
        self._open_ids = mmap.mmap(-1, _ID_BYTES)
        self._slots = _message_slots()

    @property
    def is_intact(self) -> bool:
        """Whether all are still open: ``ipywidgets.Widget.close_all()`` closes ours too."""
        return all(widget.comm is not None for widget in list(self._open.values()))

    def has(self, comm_id: str) -> bool:
        return comm_id in self._open

    def style_sheet(self) -> Any:
        return self._once("sheet", lambda: self.html(style_sheet(), "nbcancel-style"))

    def html(self, value: str = "", *classes: str) -> Any:
        style = self._once("text", lambda: self._make(versions.style_class(ipywidgets.HTML)))
        return self._visible(ipywidgets.HTML, classes, value=value, style=style)

    def box(self, children: Iterable[Any], *classes: str, shown_as: str | None = None) -> Any:
        """``shown_as`` is a box of an earlier interpreter, whose views this one takes over."""
        if not shown_as:
            return self._visible(ipywidgets.Box, classes, children=list(children))
        reopened = reopen(shown_as)
        # ipywidgets stays silent on a comm that has never sent anything.
        reopened.send({"method": "update", "state": {}, "buffer_paths": []})
        box = self._visible(
            ipywidgets.Box, classes, children=list(children), comm=reopened, model_id=shown_as
        )
        box.send_state()
        return box

    def button(self, label: str, action: Callable[[], object], **traits: str) -> Any:
        style = self._once("button", lambda: self._make(ipywidgets.ButtonStyle))
        comm_id = BUTTON_PREFIX + uuid.uuid4().hex
        self.router.add(comm_id, action)
        traits.update(description=label, style=style, model_id=comm_id)
        button = self._visible(ipywidgets.Button, [id_class(comm_id)], **traits)
        button.on_click(lambda _: action())  # for a kernel whose clicks cannot be routed
        return button

    def change(self, widget: Any, **traits: Any) -> None:
        """Send one update, if it changes anything."""
        if any(getattr(widget, name) != value for name, value in traits.items()):
            self.wait_for_turn()
            with widget.hold_sync():
                for name, value in traits.items():
                    setattr(widget, name, value)

    def wait_for_turn(self) -> None:
        slot = next(self._slots)
        self.closing.wait(slot.delay)
        slot.charge(1)

    def close(self, widget: Any) -> None:
        for comm_id in [key for key, other in self._open.items() if other is widget]:
            self.router.remove(comm_id)
            del self._open[comm_id]
        widget.close()
        self._share_ids()

    def close_all(self, but: Iterable[Any] = ()) -> None:
        kept = {id(widget) for widget in but}
        for widget in reversed(list(self._open.values())):
            if id(widget) not in kept:
                self.close(widget)
        self._shared.clear()

    def listed(self) -> list[str]:
        """The ids of the open widgets, as whichever process drew last has left them."""
        return self._open_ids[:].rstrip(b"\0").decode().split()

    def close_abandoned(self, comm_ids: Iterable[str]) -> None:
        """Close in the front end what an earlier process had open."""
        for comm_id in reversed(list(comm_ids)):
            if comm_id not in self._open:
                versions.end_of_comm(ipywidgets.Widget, comm_id).close(deleting=True)
        self._share_ids()

    def forget_all(self) -> None:
        """Drop the widgets after a rollback, which has made them stale. It sends nothing."""
        for comm_id, widget in self._open.items():
            self.router.remove(comm_id)
            if widget.comm is not None:
                versions.mute(widget.comm)
                with contextlib.suppress(KeyError):  # it was being closed as the fork was made
                    widget.close()
        self._open, self._shared, self.closing = {}, {}, threading.Event()
        self._slots = _message_slots()

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        """Each widget would otherwise bring its own layout and style, and triple the traffic."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _visible(self, kind: type, classes: Iterable[str], **traits: Any) -> Any:
        layout = self._once("layout", lambda: self._make(ipywidgets.Layout))
        return self._make(kind, layout=layout, _dom_classes=list(classes), **traits)

    def _make(self, kind: type, model_id: str = "", **traits: Any) -> Any:
        model_id = model_id or uuid.uuid4().hex
        self._share_ids(model_id)  # first, as the process may end as soon as it has opened it
        self._open[model_id] = widget = kind(model_id=model_id, **traits)
        return widget

    def _share_ids(self, *about_to_open: str) -> None:
        ids = " ".join([*self._open, *about_to_open])
        self._open_ids[:] = ids.encode()[:_ID_BYTES].ljust(_ID_BYTES, b"\0")


def style_sheet() -> str:
    """With the script: HTML that is put into a page runs no ``<script>``, but does run handlers."""
    folder = resources.files(__package__)
    css, script = (folder.joinpath(f"panel.{kind}").read_text("utf-8") for kind in ("css", "js"))
    return f'<style>{css}</style><style onload="{html.escape(script)}"></style>'


def id_class(comm_id: str) -> str:
    """The CSS class that only the button with this comm has."""
    return f"nbcancel-id-{comm_id[-12:]}"


def sendable(words: str) -> str:
    """The text without lone surrogates, which cannot be put in a message."""
    return words.encode(errors="replace").decode()


def _message_slots() -> Iterator[RateLimit]:
    """Nine that each send once a second: ten messages at most, however the network bunches them."""
    return itertools.cycle([RateLimit(per_second=1) for _ in range(9)])


def reopen(comm_id: str) -> Any:
    """Our end of a comm that the front end still has open, which gets its messages again."""
    shell: Any = get_ipython()
    reopened = versions.end_of_comm(ipywidgets.Widget, comm_id)
    shell.kernel.comm_manager.register_comm(reopened)
    reopened.kernel = shell.kernel
    return reopened
