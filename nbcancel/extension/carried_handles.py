"""Takes the notebook's handles through a restart, with the residents that have been saved.

A handle is packed as its key and the token of its ``SavedResidents``. Their contents and the links
go apart, as values with no name. So the bytes are written once however many variables hold a
handle, and a failure of theirs costs no variable.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from nbcancel._util import Loss, Participant, Recovery, list_names, participants
from nbcancel.devices.client import saving
from nbcancel.devices.client.worker_client import Worker
from nbcancel.devices.session import Session
from nbcancel.variables.handles import handle
from nbcancel.variables.handles.handle import Handle, HandleTarget, target_of
from nbcancel.variables.handles.residents import Resident
from nbcancel.variables.handles.saved import Contents, SavedResidents
from nbcancel.variables.transfer.links import Link

_ENDS_TOO = "it is only in a worker, which ends too"


class CarriedHandles(Participant):
    """For a full reset it has the workers save their residents, which stay live meanwhile."""

    #: The one that handles arrive at.
    current: ClassVar[Callable[[], CarriedHandles | None]] = staticmethod(lambda: None)

    def __init__(
        self, session: Callable[[], Session], bring_in_results: Callable[[], None]
    ) -> None:
        self._session, self._bring_in_results = session, bring_in_results
        self._copies = weakref.WeakKeyDictionary[Recovery, dict[object, saving.Copy]]()
        self._arrived: list[SavedResidents] = []
        if earlier := CarriedHandles.current():  # of an extension that has been unloaded
            participants.remove(earlier)
        CarriedHandles.current = weakref.ref(self)
        participants.add(self)

    def drop_copies(self) -> None:
        """The reset has been declined. Its traceback may keep the ``Recovery`` alive."""
        if not self._copies:
            return
        for copies in list(self._copies.values()):
            for copy in copies.values():
                if copy.saved:
                    copy.saved.contents, copy.saved.residents = None, {}
        self._copies.clear()
        gc.collect()  # the archive's packers are cycles, and have views of the bytes

    def before_archive(self, recovery: Recovery) -> None:
        if recovery.is_reset and recovery not in self._copies:
            self._bring_in_results()
            self._copies[recovery] = self._save(is_forecast=recovery.is_forecast)

    def losses(self, recovery: Recovery) -> list[Loss]:
        if not recovery.restarts:
            return []
        self.before_archive(recovery)  # only saving tells, and this may be asked first
        live = [each for each in handle.all_handles() if not target_of(each).holder.lost]
        reasons = ((each, self._fate(recovery, target_of(each))[1]) for each in live)
        return [Loss(why, "Run the cell that made it again.", each) for each, why in reasons if why]

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        return {
            Handle: functools.partial(self._reduce_handle, recovery),
            SavedResidents: _reduce_saved,
            Link: lambda link: link.reduce([h for h in link.handles if self._kept(recovery, h)]),
        }

    def unnamed_values(self, recovery: Recovery) -> dict[str, object]:
        names: dict[object, list[str]] = {}
        for each in handle.all_handles():
            target = target_of(each)
            if (saved := self._kept(recovery, each)) and saved.contents:
                is_linked = target.link and target.link.token in saved.contents.links
                for value in (saved, target.link) if is_linked else (saved,):
                    names.setdefault(value, []).append(target.resident.name)
        values: dict[str, object] = {}
        for value, held in names.items():
            what = (
                "the link between the notebook's variables and the values"
                if type(value) is Link
                else "the saved copy"
            )
            name = f"{what} of {list_names(held)}"
            values[f"{name} ({len(values)})" if name in values else name] = value
        return values

    def after_recovery(self, recovery: Recovery) -> None:
        self._arrived = []

    def saved_with(self, token: str, device: str, lost: str) -> SavedResidents:
        """On arrival. It is ``lost`` until its contents come, and kept alive until all has."""
        if (saved := SavedResidents.with_token(token)) is None:
            self._arrived.append(saved := SavedResidents(device, self._session(), lost, token))
        return saved

    def _save(self, *, is_forecast: bool) -> dict[object, saving.Copy]:
        copies: dict[object, saving.Copy] = {}
        for device in self._session().worker_devices(()):
            for worker in list(device.pool.workers):
                if is_forecast:
                    copies[worker] = saving.Copy(None, saving.foresee_losses(device, worker))
                else:  # a remote device's setups do not come along
                    copies[worker] = saving.copy_out(device, worker, renews=worker.process.is_local)
        return copies

    def _fate(self, recovery: Recovery, target: HandleTarget) -> tuple[SavedResidents | None, str]:
        """Where its value is saved, and why that is missing or different."""
        holder, key = target.holder, target.resident.key
        if isinstance(holder, SavedResidents) and not holder.lost:
            return holder, ""
        copy = self._copies.get(recovery, {}).get(holder) if isinstance(holder, Worker) else None
        if copy is None:
            return None, _ENDS_TOO
        if copy.saved and key in copy.saved.residents:
            return copy.saved, copy.lost.get(key, "")
        return None, copy.lost.get(key, "" if recovery.is_forecast else _ENDS_TOO)

    def _kept(self, recovery: Recovery, each: Handle) -> SavedResidents | None:
        return self._fate(recovery, target_of(each))[0]

    def _reduce_handle(self, recovery: Recovery, each: Handle) -> Any:
        target = target_of(each)
        holder, (saved, why) = target.holder, self._fate(recovery, target)
        if saved:
            token, lost = saved.token, "its saved copy did not come through the restart"
        else:
            token, lost = "", holder.lost or f"Python was restarted, and it was not kept ({why})"
        return _arrive, (target.resident, token, holder.device, lost)


def _saved_with(token: str, device: str, lost: str) -> SavedResidents:
    carrier = CarriedHandles.current()
    assert carrier is not None
    return carrier.saved_with(token, device, lost)


def _arrive(resident: Resident, token: str, device: str, lost: str) -> Handle:
    found = handle.with_key(resident.key)
    return Handle(resident, _saved_with(token, device, lost)) if found is None else found


def _reduce_saved(saved: SavedResidents) -> Any:
    return _fill, (saved.token, saved.device, saved.contents)


def _fill(token: str, device: str, contents: Contents) -> SavedResidents:
    saved = _saved_with(token, device, "")
    saved.contents, saved.lost = contents, None
    return saved
