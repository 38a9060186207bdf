"""The notebook's side of a ``%%step`` cell: sends its inputs, and applies what it did.

Invariant: a reply is applied whole or not at all.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.device import Holder
from . import cache, modules, patches, process, randomness, usage
from .conflicts import Conflicts
from .handles import Handle
from .incoming import reply_again
from .inputs import Inputs
from .links import Link
from .memory import Region, differing_runs, swap
from .messages import MemoryKey, MemoryQuestion, NameQuestion, Reply, Request
from .packing import Unpacker, as_sendable, collector_paused, why_not
from .receiver import Receiver
from .twins import of_unpacker
from .usage import Usage

_MOST_RETRIES = 20

#: The cached regions whose workers will be told when the notebook frees them.
_watched: set[tuple[int, MemoryKey]] = set()


class Applied(NamedTuple):
    #: Of the cell's last expression.
    value: Any
    notes: list[str]
    #: What a background step made of variables that the user has changed since.
    withheld: dict[str, Any]


class _Loaded(NamedTuple):
    copies: list[Any]
    bound: dict[str, Any]
    value: Any
    #: What a new link is made of: objects by position, regions, and handles.
    linked: dict[int, Any]
    regions: list[Region]
    handles: list[Handle]


class _LoadError(Exception):
    """Its arguments are a name or a twin's number, and the cause."""


class Outgoing:
    @collector_paused
    def __init__(
        self,
        user_ns: dict[str, Any],
        python_source: str,
        *,
        background: bool,
        hidden: Callable[[str], bool],
        device: str | None = None,
    ) -> None:
        """Raises ``PicklingError`` or ``DeviceLost`` if the cell needs what cannot be sent."""
        self._namespace = user_ns
        self._inputs = inputs = Inputs(user_ns, hidden, device, background=background)
        used = usage.of_source(python_source)
        shipment = inputs.ship(used)
        self._conflicts = Conflicts(inputs, shipment) if background else None
        self._token = uuid.uuid4().hex
        #: The worker that the cell must run in, if it uses a resident.
        self.holder: Holder | None = inputs.borrower.holder
        self.request: Any = Request(
            self._token,
            process.capture_process_state(device),
            None if background else randomness.capture(),
            shipment,
            [name for name in inputs.usage.names() | inputs.usage.binds if name not in user_ns],
            inputs.usage.everything,
            sorted(used.imports),
        )

    def answer(self, question: MemoryQuestion | NameQuestion) -> Any:
        if isinstance(question, NameQuestion):
            if question.name not in self._namespace or question.name in self._inputs.values:
                return None
            shipment = self._inputs.ship(Usage(reads={question.name}))
            return shipment if question.name in self._inputs.values else None
        region = self._inputs.on_request[question.key]
        runs = [(0, region.size)]
        if question.digests is not None:
            runs = differing_runs(question.digests, region.hash_chunks())
        return [(start, as_sendable(region.view()[start:end])) for start, end in runs]

    @collector_paused
    def apply(self, reply: Reply, holder: Holder) -> Applied:
        self.request = None
        conflicts, withheld = self._conflicts, {}
        held_back: set[str] = set()
        if conflicts:
            held_back = {
                name
                for name in (*reply.bound, *reply.deleted)
                if conflicts.is_rebound(name) or conflicts.is_changed(name)
            }
            rebound = filter(conflicts.is_rebound, conflicts.changed_by_step(reply))
            withheld = {name: self._inputs.values[name] for name in rebound}
            withheld |= conflicts.divert(reply)
        if reply.process_change:
            process.apply_change(reply.process_change)  # imports below may depend on it
        reply, loaded = self._load_or_leave_resident(reply, holder)
        modules.import_quietly(reply.imports)
        notes = self._rebind(reply, loaded, held_back | withheld.keys())
        withheld |= {name: loaded.bound[name] for name in reply.bound if name in held_back}
        withheld |= {name: loaded.bound[name] for name in reply.bound if name in withheld}
        if spared := sorted(held_back | withheld.keys()):
            notes.append(f"not overwritten, as changed since the step began: {', '.join(spared)}")
        for handle in self._inputs.borrower.handles:
            if handle._holder is holder and (new := reply.descriptions.get(handle._resident.key)):
                handle._resident = handle._resident._replace(description=new[0], usage=new[1])
        if conflicts and conflicts.spares_links:
            notes.append(
                "the values that the notebook shares with the step's residents have changed "
                "since it began, so what the step did to them stays in its worker"
            )
        elif reply.link and not withheld:
            self._link(reply.link.token, loaded, holder)
        if reply.random_states is not None:
            randomness.restore(reply.random_states)
        self._watch_cached_regions(holder)
        return Applied(loaded.value, notes, withheld)

    def _link(self, token: str, loaded: _Loaded, holder: Holder) -> None:
        inputs = self._inputs
        handles = [*loaded.handles, *inputs.borrower.handles]
        handles += [handle for link in inputs.links for handle in link.handles]
        handles = [handle for handle in handles if handle._holder is holder]
        Link(token, holder, self._namespace, loaded.linked, loaded.regions, handles)

    def _load_or_leave_resident(self, reply: Reply, holder: Holder) -> tuple[Reply, _Loaded]:
        failures: list[tuple[str | int, str]] = []
        while True:
            try:
                return reply, self._load(reply, holder)
            except _LoadError as error:
                failure: Any = error.args
            again = None
            # A background step's worker has moved on to other work.
            if not self._conflicts and failure not in failures and len(failures) < _MOST_RETRIES:
                failures.append(failure)
                again = holder.call("keep variables", reply_again, self._token, failures)
            if again is None:
                what = repr(failure[0]) if isinstance(failure[0], str) else "a changed value"
                raise pickle.UnpicklingError(
                    f"the step ran, but {what} cannot be loaded in the notebook ({failure[1]}). "
                    "Your notebook's variables are unchanged."
                )
            reply = again

    def _load(self, reply: Reply, holder: Holder) -> _Loaded:
        inputs = self._inputs
        receiver = Receiver(self._namespace, is_worker=False, regions=list(inputs.regions))
        twins = [inputs.twins[number] for number in reply.twins]
        handles = [Handle(resident, holder) for resident in reply.residents]
        receiver.keeps_regions = reply.link is not None
        # The first twins and regions are the linked ones.
        spared = inputs.linked if self._conflicts and self._conflicts.spares_links else (0, 0)
        at: str | int = "_"
        try:
            for index, offset, data in reply.memory:
                if index >= spared[1] and not inputs.regions[index].has_moved():
                    new = memoryview(data).cast("B")
                    old = inputs.regions[index].view()[offset : offset + len(new)]
                    swap(old, new)
                    receiver.undo.append(functools.partial(swap, old, new))
            unpacker = Unpacker(reply.parcel, receiver, [*twins, *handles])
            for number in reply.patched:
                at = number
                patch = unpacker.load()
                if number > spared[0]:
                    patches.apply(patch, receiver)
            copies, bound = [], {}
            for at in reply.replaced:  # noqa: B007
                copies.append(unpacker.load())
            for at in reply.bound:
                bound[at] = unpacker.load()
            at = "_"
            value = unpacker.load()
        except BaseException as error:
            patches.roll_back(receiver)
            if isinstance(error, Exception):
                raise _LoadError(at, why_not(error)) from None
            raise
        linked, regions = {}, []
        if link := reply.link:
            linked = {place: inputs.twins[number] for place, number in enumerate(link.twins)}
            new_twins = of_unpacker(unpacker, link.packed)
            for place, number in enumerate(link.packed, len(link.twins)):
                if number in new_twins:
                    linked[place] = new_twins[number]
            regions = [receiver.regions[index] for index in link.regions]
        return _Loaded(copies, bound, value, linked, regions, handles)

    def _rebind(self, reply: Reply, loaded: _Loaded, spared: set[str]) -> list[str]:
        namespace, inputs = self._namespace, self._inputs
        notes = []
        originals = [inputs.twins[number] for number in reply.replaced]
        copies = dict(zip(map(id, originals), loaded.copies, strict=True))
        if copies:
            aliases = {
                name: copies[id(value)]
                for name, value in list(namespace.items())
                if id(value) in copies and name not in spared and name not in reply.deleted
            }
            notes = [
                f"{name} ({type(copy).__name__}) cannot be updated in place, so the name now "
                "refers to the step's copy; a container that holds the old object keeps it"
                for name, copy in aliases.items()
                if loaded.bound.get(name, copy) is copy and not name.startswith("_")
            ]
            namespace.update(aliases)
        for name, value in loaded.bound.items():
            if name not in spared:
                namespace[name] = value
        for name in reply.deleted:
            if name not in spared:
                namespace.pop(name, None)
        return notes

    def _watch_cached_regions(self, holder: Holder) -> None:
        for key, region in self._inputs.on_request.items():
            if (id(holder), key) not in _watched:
                with contextlib.suppress(TypeError):
                    weakref.finalize(region.roots[0], _forget, holder, key).atexit = False
                    _watched.add((id(holder), key))


def _forget(holder: Holder, key: MemoryKey) -> None:
    _watched.discard((id(holder), key))
    if holder.lost is None:
        holder.post(cache.forget, key)
