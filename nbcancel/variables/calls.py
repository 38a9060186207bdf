"""Function calls on a device. Arguments are copied: changing them there changes nothing here."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from nbcancel.cancel import DeviceLost, context
from nbcancel.steps import Holder

from . import finalizers, process, residents, simple_calls, stopping
from .borrowing import Borrower
from .following import follower
from .handles import Handle
from .namespace import lent_to_calls, worker_namespace
from .packing import HoldsRuntime, Packer, Pickled, Unpacker, main_namespace, why_not
from .randomness import Seeds, Streams
from .receiver import Receiver
from .sending import Sender, Sent
from .tracking import tracker

_MISSING = object()
#: In place of a call's seeds, which may refer to its arguments.
_IN_THE_PICKLE = "in the pickle"


def pack_call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    streams: Streams | None = None,
    device: str | None = None,
) -> tuple[Any, Holder | None]:
    """Also returns the worker that the call must run in, if it uses a resident of ``device``.

    ``streams`` is for a call that runs beside the caller, who may then change its arguments.
    """
    namespace = main_namespace()
    state = process.capture_process_state(device)
    sender = Sender(namespace, device, seeds=False, is_call=True) if tracker.is_on else None
    if not sender and (simple := simple_calls.pack(fn, args, namespace)) is not None:
        return (state, None, streams and streams.seeds_for([]), simple), None
    while not (packed := _pack(fn, args, namespace, device, sender)):
        pass
    packer, borrower, contents = packed
    sent = None
    if sender:
        sent = sender.finish(packer.met, packer.usage)
        if step := context.live().step:
            for note in sender.notes():
                step.note(note)
    packer.dump(streams and streams.seeds_for(packer.generators))
    # A handle must outlive the packing, or its value could be released before the call.
    alive = _KeepAlive(borrower.handles) if borrower.handles else None
    call = (tuple(packer.seal(copy=bool(streams))), *contents, alive)
    return (state, sent, _IN_THE_PICKLE, call), borrower.holder


def _pack(
    fn: Any, args: Any, namespace: dict[str, Any], device: str | None, sender: Sender | None
) -> tuple[Packer, Borrower, tuple[Any, ...]] | None:
    """None if the notebook's state must be packed anew, as it has to come first."""
    borrower = Borrower(device)
    packer = _packer(namespace, borrower)
    if (places := sender.dump(packer) if sender else {}) is None:
        return None
    try:
        packer.dump((fn, args))
    except (DeviceLost, MemoryError):
        raise
    except Exception as error:
        raise _name_the_culprit(fn, args, error, device) from None
    seen: set[str] = set()
    present: list[str] = []
    absent: list[str] = []
    while True:
        if borrower.handles:
            packer.uses(borrower.usage)
        if not (names := packer.usage.reads - seen):
            break
        seen |= names
        for name in sorted(names):
            if (value := namespace.get(name, _MISSING)) is _MISSING:
                absent.append(name)
            elif not name.startswith("__"):
                _dump_global(packer, name, value, fn)
                present.append(name)
    if sender and sender.needs_more(packer.met, packer.usage, bool(borrower.handles)):
        return None
    return packer, borrower, (list(places), present, absent)


class _KeepAlive:
    def __init__(self, handles: list[Handle]) -> None:
        self.handles = handles

    def __reduce__(self) -> Any:
        return tuple, ()


def _packer(namespace: dict[str, Any], borrower: Borrower) -> Packer:
    return Packer(
        namespace, is_outbound=True, keeps_views=False, reduce_handle=borrower.reduce, copies=2
    )


def _name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))


def _dump_global(packer: Packer, name: str, value: Any, fn: Any) -> None:
    try:
        packer.dump_checked(value)
    except DeviceLost:
        raise
    except Exception as error:
        raise pickle.PicklingError(
            f"{_name_of(fn)} uses the global variable {name!r} ({type(value).__name__}), "
            f"which cannot be sent to a worker: {why_not(error)}"
        ) from None


def _name_the_culprit(fn: Any, args: Any, error: Exception, device: str | None) -> Exception:
    def fails(value: Any) -> bool:
        try:
            _packer(main_namespace(), Borrower(device)).dump(value)
        except Exception:
            return True
        return False

    name = _name_of(fn)
    code = getattr(fn, "__code__", None)
    parameters = code.co_varnames[hasattr(fn, "__self__") : code.co_argcount] if code else ()
    suspects = []
    for position, value in enumerate(args):
        known_as = f", {parameters[position]!r}," if position < len(parameters) else ""
        suspects.append((f"argument {position + 1}{known_as} of {name}", value))
    for variable, cell in zip(
        getattr(code, "co_freevars", ()), getattr(fn, "__closure__", None) or (), strict=False
    ):
        if fails(cell):
            suspects.append((f"the variable {variable!r} that {name} uses", cell.cell_contents))
    what, value = next((pair for pair in suspects if fails(pair[1])), (f"the function {name}", fn))
    return pickle.PicklingError(
        f"{what} ({type(value).__name__}) cannot be pickled for a worker: {why_not(error)}"
    )


def unpack_call(packed: Any) -> tuple[Callable[..., Any], tuple[Any, ...], Seeds | None]:
    """The caller sows the seeds."""
    state, sent, seeds, call = packed
    process.apply_process_state(state)
    return _unpack(sent, *call) if seeds == _IN_THE_PICKLE else (*simple_calls.unpack(*call), seeds)


def _unpack(
    sent: Sent | None,
    parcel: Any,
    places: list[Any],
    present: list[str],
    absent: list[str],
    _: object,
) -> tuple[Any, Any, Seeds | None]:
    namespace = worker_namespace()
    if sent:
        follower.begin_call(sent)
    unpacker = Unpacker(Pickled(*parcel), Receiver(namespace, is_worker=True))
    try:
        for place in places:
            follower.put(place, unpacker.load())
        fn, args = unpacker.load()
        for name in present:
            namespace[name] = unpacker.load()
            lent_to_calls.add(name)
    finally:
        unpacker.disarm_finalizers()
    for name in absent:
        namespace.pop(name, None)
    if sent:
        follower.put_the_rest()
    return fn, args, unpacker.load()


def pack_result(value: Any) -> Any:
    """What holds a runtime stays here. Anything else that cannot be pickled is an error."""
    if type(value) in residents.ATOMS:
        return (value,)
    try:
        return _pack_around(value, []), []
    except Exception:
        sorter = residents.Sorter(is_twin=lambda value: False)
        sorter.sort(value, "result")
    for leaf, name, error in sorter.found.values():
        if not isinstance(error, HoldsRuntime) and not residents.contains_runtime(leaf):
            raise pickle.PicklingError(
                f"the {name} ({type(leaf).__name__}) cannot be pickled to leave its worker: "
                f"{why_not(error)}"
            ) from None
    found = list(sorter.found.values())
    parcel = _pack_around(value, [leaf for leaf, _, _ in found])
    return parcel, [
        residents.keep(leaf, name, residents.reason_for(error)) for leaf, name, error in found
    ]


def _pack_around(value: Any, staying: list[Any]) -> tuple[Any, ...]:
    packer = Packer(worker_namespace(), is_outbound=False, keeps_views=False, twins=staying)
    stopping.call(packer.dump_checked, value)
    finalizers.disarm(packer.finalizable)
    return tuple(packer.seal())


def unpack_result(packed: Any, holder: Holder) -> Any:
    if len(packed) == 1:
        return packed[0]
    parcel, staying = packed
    handles = [Handle(resident, holder) for resident in staying]
    return Unpacker(Pickled(*parcel), Receiver(main_namespace(), is_worker=False), handles).load()
