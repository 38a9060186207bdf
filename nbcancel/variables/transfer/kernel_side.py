"""The notebook's side of a ``%%step`` cell: sends its inputs, and applies what it did.

Invariant: a reply is applied whole or not at all.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbcancel._util import debug, describe_error
from nbcancel.steps import Holder
from nbcancel.variables.changes import merging, patching
from nbcancel.variables.handles.handle import Handle, target_of
from nbcancel.variables.handles.saved import SavedResidents
from nbcancel.variables.modules import import_quietly, paths, used_names
from nbcancel.variables.pickling import time_limits
from nbcancel.variables.pickling.packing import Unpacker, as_sendable, collector_paused, why_not
from nbcancel.variables.pickling.reducers.sides import Receiver
from nbcancel.variables.pickling.regions import Region, differing_runs, swap
from nbcancel.variables.pickling.twins import NotPlain, of_unpacker
from nbcancel.variables.settings.libraries.library import Reach
from nbcancel.variables.settings.store import Name, Place, Reading, loggable, notebook_settings
from nbcancel.variables.state.process_state import process
from nbcancel.variables.state.selection import install_modules
from nbcancel.variables.state.worker_state import WantedState

from . import region_cache
from .conflicts import Conflicts
from .inputs import Inputs
from .links import Link
from .payloads import MemoryKey, MemoryQuestion, NameQuestion, Reply, Request
from .rebinding import bound_before_use
from .worker_side import WorkerSide

_MOST_RETRIES = 20

#: The cached regions whose workers will be told when the notebook frees them.
_watched: set[tuple[int, MemoryKey]] = set()


class Applied(NamedTuple):
    """What came of applying a reply."""

    #: Of the cell's last expression.
    value: Any
    notes: list[str]
    #: What a background step made of variables that the user has changed since.
    withheld: dict[str, Any]
    #: The settings and the attributes of modules that the step assigned.
    places: list[Place]


class _LoadedReply(NamedTuple):
    """A reply's values, not yet bound to names."""

    copies: list[Any]
    bound: dict[Name, Any]
    value: Any
    #: What a new link is made of: objects by position, regions, and handles.
    linked: dict[int, Any]
    regions: list[Region]
    handles: list[Handle]


class _LoadError(Exception):
    """A value failed to load. The arguments are its name or its twin's number, and the cause."""


class _Clash(Exception):
    """A part of the reply must go to private copies, so it has to be loaded again."""


class KernelSide:
    """One cell in the kernel. It makes the ``request``, answers questions and applies the reply."""

    @collector_paused
    def __init__(
        self,
        user_ns: dict[str, Any],
        python_source: str,
        *,
        background: bool,
        hidden: Callable[[str], bool],
        device: str | None = None,
        own_places: list[Place] | None = None,
    ) -> None:
        """Raises ``PicklingError`` or ``DeviceLost`` if the cell needs what cannot be sent.

        ``own_places`` marks the replay of a setup cell, which leaves modules and settings alone.
        """
        self._namespace = user_ns
        self._used = used = used_names.of_source(python_source)
        if SavedResidents.all():
            handles = {name for name in used.binds if type(user_ns.get(name)) is Handle}
            used.reads -= bound_before_use(python_source, handles)
        for defer in (not background, False):
            inputs = Inputs(user_ns, hidden, device, used, background=background, defers_bulk=defer)
            with contextlib.suppress(NotPlain):
                packed, bulk = inputs.pack(used), inputs.pack_deferred()
                break
        self._inputs = inputs
        self._conflicts = Conflicts(inputs, packed) if background else None
        self._token = uuid.uuid4().hex
        #: The worker that the cell must run in, if it uses a resident.
        self.holder: Holder | None = inputs.picker.holder
        self.saved = list(inputs.picker.saved.values())
        libraries = None if inputs.usage.evaluates or self.holder else sorted(inputs.libraries)
        self.request: Any = Request(
            self._token,
            process.capture(device),
            background,
            packed,
            bulk,
            [name for name in inputs.usage.names() | inputs.usage.binds if name not in user_ns],
            inputs.usage.everything,
            WantedState(libraries, sorted(used.imports), not background, own_places),
        )

    def notes(self) -> list[str]:
        """What the user must know before the step runs."""
        return self._inputs.sender.notes()

    def answer(self, question: MemoryQuestion | NameQuestion) -> Any:
        if isinstance(question, NameQuestion):
            if question.name not in self._namespace or question.name in self._inputs.values:
                return None
            packed = self._inputs.pack(used_names.Usage(reads={question.name}))
            if len(self._inputs.picker.saved) > len(self.saved):
                why = "holds a value that a reset has saved: name it in the cell, to have it loaded"
                raise NameError(f"{question.name!r} {why}")
            return packed if question.name in self._inputs.values else None
        region = self._inputs.on_request[question.key]
        runs = [(0, region.size)]
        if question.digests is not None:
            runs = differing_runs(question.digests, region.hash_chunks())
        return [(start, as_sendable(region.view()[start:end])) for start, end in runs]

    @collector_paused
    def apply(self, reply: Reply, holder: Holder, *, is_partial: bool = False) -> Applied:
        """Write the step's changes back. ``is_partial`` if the step did not finish."""
        self.request = None
        with contextlib.ExitStack() as stack:
            if self._conflicts:
                stack.enter_context(self._conflicts.applying(is_partial=is_partial))
                self._conflicts.compare(reply)
            return self._apply(reply, holder)

    def _apply(self, reply: Reply, holder: Holder) -> Applied:
        conflicts, inputs = self._conflicts, self._inputs
        if reply.process_change:
            reply.process_change.apply()  # imports below may depend on it
        outdated = self._outdated(reply)
        skipped = set(outdated)
        with self._settings_and_modules(reply, skipped) as notes:
            reply, loaded = self._load_or_leave_resident(reply, holder)
        import_quietly(reply.imports)
        withheld: dict[Name, Any] = {}
        held_back: set[Name] = set()
        if conflicts:
            conflicts.merge_frames()
            changed = conflicts.changed_by_step(filter(conflicts.is_rebound, inputs.values))
            withheld = {name: inputs.values[name] for name in changed} | conflicts.copies
            names = (*loaded.bound, *reply.deleted)
            held_back = {n for n in names if conflicts.is_rebound(n) or conflicts.is_changed(n)}
            withheld |= {n: v for n, v in loaded.bound.items() if n in held_back or n in withheld}
        notes += reply.notes + self._rebind(reply, loaded, {*held_back, *withheld, *skipped})
        trivial = {name for name in held_back if self._is_trivial(name, loaded)}
        withheld = {name: value for name, value in withheld.items() if name not in trivial}
        if spared := sorted(map(str, {*held_back, *outdated} - {*withheld, *trivial})):
            listed = ", ".join(spared)
            notes.append(f"not overwritten, as changed here while the %%step cell ran: {listed}")
        inputs.sender.note_kept(reply.kept)
        if inputs.streams:
            inputs.streams.note_return()
        for target in map(target_of, inputs.picker.handles):
            if target.is_with(holder) and (new := reply.descriptions.get(target.resident.key)):
                target.resident = target.resident._replace(description=new[0], usage=new[1])
        if conflicts and conflicts.spares_links:
            notes.append(
                "variables that the worker's values refer to changed here while the %%step cell "
                "ran, so what it did to them stays in its worker"
            )
        elif reply.link and not withheld:
            self._link(reply.link.token, loaded, holder)
        self._watch_cached_regions(holder)
        offered = {name: value for name, value in withheld.items() if isinstance(name, str)}
        if offered:
            debug("withheld from a background step: %s", list(offered))
        places = [*reply.places, *Reading(reply.state.table).places()]
        return Applied(loaded.value, notes, offered, places)

    def _is_trivial(self, name: Name, loaded: _LoadedReply) -> bool:
        """Whether it is of no interest that both sides have bound the name."""
        is_alike = merging.is_same(loaded.bound.get(name, paths.ABSENT), self._inputs.current(name))
        is_input = name in self._inputs.values and name not in self._inputs.left_behind
        return name in self._used.scratch or (is_alike and not is_input)

    def _outdated(self, reply: Reply) -> set[Place]:
        """The settings that a background step changed, and the notebook too in another way."""
        theirs, then = Reading(reply.state.table), self._inputs.sender.reading
        places = [*theirs.places(), *(place for place in reply.places if place.library)]
        if not (self._conflicts and places):
            return set()
        now = notebook_settings.read(Reach.NEAR)
        ours = now.changes_since(then)
        both = {*ours.places(), *ours.objects}.intersection(places)
        # A library that has been imported since has changed nothing by that.
        return {p for p in both if p.group in then.table and now.get(p) != theirs.get(p)}

    @contextlib.contextmanager
    def _settings_and_modules(self, reply: Reply, skipped: set[Place]) -> Iterator[list[str]]:
        """Puts them in place for the values to be loaded, and the settings back if that fails."""
        table = {
            group: {key: value for key, value in keys.items() if Place(*group, key) not in skipped}
            for group, keys in reply.state.table.items()
        }
        has_state = table or reply.state.modules
        before = notebook_settings.read(Reach.RESTART) if has_state else Reading()
        # The worker's copy of a module that was not sent for this step is not the notebook's.
        sent = self._inputs.sender.selection.modules.keys()
        own = {m.code.name for m in reply.state.modules if m.code.name in sys.modules} - sent
        new = [module for module in reply.state.modules if module.code.name not in own]
        skipped.update(place for place in reply.places if place.module in own)
        try:
            notebook_settings.write(table)
            notes = install_modules(reply.state._replace(modules=new))
            if notes is not None:
                notebook_settings.write(before.table)
                notebook_settings.write(table)
            yield notes or []
        except BaseException:
            notebook_settings.write(before.table)
            raise

    def _link(self, token: str, loaded: _LoadedReply, holder: Holder) -> None:
        inputs = self._inputs
        handles = [*loaded.handles, *inputs.picker.handles]
        handles += [handle for link in inputs.links for handle in link.handles]
        handles = [handle for handle in handles if target_of(handle).is_with(holder)]
        Link(token, holder, self._namespace, loaded.linked, loaded.regions, handles)

    def _load_or_leave_resident(self, reply: Reply, holder: Holder) -> tuple[Reply, _LoadedReply]:
        failures: list[tuple[Name | int, str]] = []
        # Made once for each reply, as the end of a handle frees its value.
        handles = [Handle(resident, holder) for resident in reply.residents]
        while True:
            try:
                return reply, self._load(reply, handles)
            except _Clash:
                continue
            except _LoadError as error:
                failure: Any = error.args
            again = None
            # A background step's worker has moved on to other work.
            if not self._conflicts and failure not in failures and len(failures) < _MOST_RETRIES:
                failures.append(failure)
                time_limits.go_on_as_clean_up()  # it may be a Stop that has made the loading fail
                again = holder.call("keep variables", WorkerSide.reply_again, self._token, failures)
            if again is None:
                what = "a changed value" if type(failure[0]) is int else repr(str(failure[0]))
                raise pickle.UnpicklingError(
                    f"the cell ran, but {what} cannot be loaded in the notebook ({failure[1]}). "
                    "Your variables are unchanged."
                )
            reply, handles = again, [Handle(resident, holder) for resident in again.residents]

    def _load(self, reply: Reply, handles: list[Handle]) -> _LoadedReply:
        inputs, conflicts = self._inputs, self._conflicts
        receiver = Receiver(self._namespace, is_worker=False, regions=list(inputs.regions))
        twins = [inputs.twins[number] for number in reply.twins]
        receiver.keeps_regions = reply.link is not None
        # The first twins and regions are the linked ones.
        spared = inputs.linked if conflicts and conflicts.spares_links else (0, 0)
        at: Any = "_"
        try:
            for index, offset, data in reply.memory:
                if index >= spared[1] and not inputs.regions[index].has_moved():
                    merged = conflicts.merge_memory(index, offset, data) if conflicts else data
                    new = memoryview(merged).cast("B")
                    old = inputs.regions[index].view()[offset : offset + len(new)]
                    swap(old, new)
                    receiver.undo.append(functools.partial(swap, old, new))
            unpacker = Unpacker(reply.pickled, receiver, [*twins, *handles])
            for number in reply.patched:
                at = number
                patch = time_limits.call(unpacker.load)
                if number > spared[0] and (patch := conflicts.merge(patch) if conflicts else patch):
                    patching.apply(patch, receiver)
            if conflicts and conflicts.has_new_clashes:
                raise _Clash
            copies, bound = [], {}
            for at in reply.replaced:  # noqa: B007
                copies.append(time_limits.call(unpacker.load))
            for at in (*reply.bound, *reply.places):
                bound[at] = time_limits.call(unpacker.load)
            at = "_"
            value = time_limits.call(unpacker.load)
        except BaseException as error:
            patching.roll_back(receiver)
            if conflicts and isinstance(error, _Clash):
                conflicts.divert()
            elif isinstance(error, Exception):
                debug("%s did not load: %s", loggable([at]), describe_error(error))
                raise _LoadError(at, why_not(error)) from None
            raise
        linked, regions = {}, []
        if link := reply.link:
            linked = dict(enumerate(inputs.twins[number] for number in link.twins))
            new_twins = of_unpacker(unpacker, link.packed)
            positions = enumerate(link.packed, len(link.twins))
            linked |= {position: new_twins[n] for position, n in positions if n in new_twins}
            regions = [receiver.regions[index] for index in link.regions]
        return _LoadedReply(copies, bound, value, linked, regions, handles)

    def _rebind(self, reply: Reply, loaded: _LoadedReply, spared: set[Name]) -> list[str]:
        namespace, inputs = self._namespace, self._inputs
        originals = [inputs.twins[number] for number in reply.replaced]
        copies = dict(zip(map(id, originals), loaded.copies, strict=True))
        held = list(namespace.items()) if copies else []
        left = spared.union(reply.deleted)
        aliases = {n: copies[id(old)] for n, old in held if id(old) in copies and n not in left}
        notes = [
            f"{name} ({type(copy).__name__}) cannot be updated in place, so the name now "
            "refers to the worker's copy; a container that holds the old object keeps it"
            for name, copy in aliases.items()
            if loaded.bound.get(name, copy) is copy and not name.startswith("_")
        ]
        namespace.update(aliases)
        for name, value in loaded.bound.items():
            if name in spared:
                continue
            if isinstance(name, Place):
                notebook_settings.put(name, value)
            else:
                namespace[name] = value
        for name in set(reply.deleted) - spared:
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
    holder.post(region_cache.forget, key)
