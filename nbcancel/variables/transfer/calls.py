"""Function calls on a device. Arguments are copied: changing them there changes nothing here."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from nbcancel._util import suppress_and_log
from nbcancel.cancel import DeviceLost, call_interruptibly
from nbcancel.steps import Holder, current_step
from nbcancel.variables.handles import residents
from nbcancel.variables.handles.handle import Handle, WorkerPicker
from nbcancel.variables.modules import finalizers, used_names
from nbcancel.variables.modules.main_module import main_namespace, worker_globals, worker_namespace
from nbcancel.variables.objects import ATOMS
from nbcancel.variables.pickling import packing, time_limits
from nbcancel.variables.pickling.packing import HoldsRuntime, Packer, Pickled, Unpacker, why_not
from nbcancel.variables.pickling.reducers import functions
from nbcancel.variables.pickling.reducers.sides import Receiver
from nbcancel.variables.settings.detection.tracking import tracker
from nbcancel.variables.settings.randomness import RandomStreams, Seeds
from nbcancel.variables.state.process_state import process
from nbcancel.variables.state.state_sender import SentState, StateSender
from nbcancel.variables.state.worker_state import worker_state

_MISSING = object()
#: In place of a call's seeds, which may refer to its arguments.
_IN_THE_PICKLE = "in_the_pickle"


def pack_call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    streams: RandomStreams | None = None,
    device: str | None = None,
    also: used_names.Usage | None = None,
) -> tuple[Any, WorkerPicker | None]:
    """Pack a call. Also returns what has picked its worker, if it may use a resident.

    ``streams`` is for a call that runs beside the caller, who may then change its arguments.
    ``also`` is for code that the arguments hide. It gets those of its globals that can be sent.
    """
    namespace = main_namespace()
    state = process.capture(device)
    sender = StateSender(namespace, device, seeds=False, is_call=True) if tracker.is_on else None
    if not sender and (simple := _pack_simple(fn, args, namespace)) is not None:
        return (state, None, streams and streams.seeds_for([]), simple), None
    left_out: set[str] = set()
    while not (packed := _pack(fn, args, namespace, device, sender, also, left_out)):
        pass
    packer, picker, contents = packed
    sent = sender.finish(packer.met, packer.usage) if sender else None
    if sender and (step := current_step()):
        for note in sender.notes():
            step.note(note)
    packer.dump(streams and streams.seeds_for(packer.generators))
    # A handle must outlive the packing, or its value could be released before the call.
    alive = _KeepAlive(picker.handles) if picker.handles else None
    call = (tuple(packer.seal(copy=bool(streams))), *contents, alive)
    return (state, sent, _IN_THE_PICKLE, call), picker


def _pack(
    fn: Any,
    args: Any,
    namespace: dict[str, Any],
    device: str | None,
    sender: StateSender | None,
    also: used_names.Usage | None,
    left_out: set[str],
) -> tuple[Packer, WorkerPicker, tuple[Any, ...]] | None:
    """None if the notebook's state must be packed anew, as it has to come first."""
    picker = WorkerPicker(device)
    packer = _packer(namespace, None if also else picker)
    if also:
        packer.usage.add(also)
    if (places := sender.dump(packer) if sender else {}) is None:
        return None
    try:
        call_interruptibly(packer.dump, (fn, args))
    except (DeviceLost, MemoryError):
        raise
    except Exception as error:
        raise _name_the_culprit(fn, args, error, device) from None
    seen = set(left_out)
    present: list[str] = []
    absent: list[str] = []
    while True:
        if picker.handles:
            packer.usage.add(picker.usage)
        if not (names := packer.usage.reads - seen):
            break
        seen |= names
        for name in sorted(names):
            if (value := namespace.get(name, _MISSING)) is _MISSING:
                absent.append(name)
            elif not name.startswith("__"):
                try:
                    _dump_global(packer, name, value, fn)
                except (pickle.PicklingError, DeviceLost):
                    if not also:
                        raise
                    left_out.add(name)
                    return None
                present.append(name)
    if sender and sender.needs_more(packer.met, packer.usage, bool(picker.handles or also)):
        return None
    return packer, picker, (list(places), present, absent)


class _KeepAlive(list[Handle]):
    """Holds the handles until the call is sent, and pickles as nothing."""

    def __reduce__(self) -> Any:
        return tuple, ()


def _packer(namespace: dict[str, Any], picker: WorkerPicker | None) -> Packer:
    reduce = picker.reduce if picker else None
    return Packer(namespace, is_outbound=True, keeps_views=False, reduce_handle=reduce, copies=2)


def _name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))


def _dump_global(packer: Packer, name: str, value: Any, fn: Any) -> None:
    try:
        call_interruptibly(packer.dump_checked, value)
    except DeviceLost:
        raise
    except Exception as error:
        raise pickle.PicklingError(
            f"{_name_of(fn)} uses the global variable {name!r} ({type(value).__name__}), "
            f"which cannot be sent to a worker: {why_not(error)}"
        ) from None


def _name_the_culprit(fn: Any, args: Any, error: Exception, device: str | None) -> Exception:
    def fails(value: Any) -> bool:
        with suppress_and_log():
            _packer(main_namespace(), WorkerPicker(device)).dump(value)
            return False
        return True

    name = _name_of(fn)
    code = getattr(fn, "__code__", None)
    parameters = code.co_varnames[hasattr(fn, "__self__") : code.co_argcount] if code else ()
    suspects = []
    for position, value in enumerate(args):
        known_as = f", {parameters[position]!r}," if position < len(parameters) else ""
        suspects.append((f"argument {position + 1}{known_as} of {name}", value))
    cells = getattr(fn, "__closure__", None) or ()
    for variable, cell in zip(getattr(code, "co_freevars", ()), cells, strict=False):
        if fails(cell):
            suspects.append((f"the variable {variable!r} that {name} uses", cell.cell_contents))
    what, value = next((pair for pair in suspects if fails(pair[1])), (f"the function {name}", fn))
    return pickle.PicklingError(
        f"{what} ({type(value).__name__}) cannot be sent to a worker: {why_not(error)}"
    )


def unpack_call(packed: Any) -> tuple[Callable[..., Any], tuple[Any, ...], Seeds | None]:
    """The function, its arguments, and the seeds that the caller must apply."""
    state, sent, seeds, call = packed
    process.apply(state)
    return _unpack(sent, call) if seeds == _IN_THE_PICKLE else (*_unpack_simple(*call), seeds)


def _unpack(sent: SentState | None, call: Any) -> tuple[Any, Any, Seeds | None]:
    pickled, places, present, absent, _ = call
    namespace = worker_namespace()
    if sent:
        worker_state.begin_call(sent)
    unpacker = Unpacker(Pickled(*pickled), Receiver(namespace, is_worker=True))
    try:
        for place in places:
            worker_state.put(place, unpacker.load())
        fn, args = unpacker.load()
        for name in present:
            namespace[name] = unpacker.load()
            worker_globals.lent_to_calls.add(name)
    finally:
        unpacker.disarm_finalizers()
    for name in absent:
        namespace.pop(name, None)
    if sent:
        worker_state.put_the_rest()
    return fn, args, unpacker.load()


def pack_result(value: Any) -> Any:
    """Pack a result. What holds a runtime stays here; any other failure to pickle is an error."""
    if type(value) in ATOMS:
        return (value,)
    with suppress_and_log():
        return _pack_around(value, []), []
    finder = residents.ResidentFinder()
    finder.search(value, "result")
    for leaf, name, error in finder.found.values():
        if not isinstance(error, HoldsRuntime) and not residents.contains_runtime(leaf):
            raise pickle.PicklingError(
                f"the {name} ({type(leaf).__name__}) cannot be sent back from its worker: "
                f"{why_not(error)}"
            ) from None
    found = list(finder.found.values())
    pickled = _pack_around(value, [leaf for leaf, _, _ in found])
    return pickled, [residents.keep(*each) for each in found]


def _pack_around(value: Any, staying: list[Any]) -> tuple[Any, ...]:
    packer = Packer(worker_namespace(), is_outbound=False, keeps_views=False, twins=staying)
    time_limits.call(packer.dump_checked, value)
    finalizers.disarm(packer.finalizable)
    return tuple(packer.seal())


def unpack_result(packed: Any, holder: Holder) -> Any:
    if len(packed) == 1:
        return packed[0]
    pickled, staying = packed
    handles = [Handle(resident, holder) for resident in staying]
    return packing.load_in_kernel(Pickled(*pickled), handles)


def _pack_simple(fn: Any, args: Any, namespace: dict[str, Any]) -> tuple[Any, ...] | None:
    """A shortcut for a call that needs only a function and atoms. None for any other."""
    if not ATOMS.issuperset(map(type, args)):
        return None
    if type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType:
        return pickle.dumps(fn), None, args
    if type(fn) is not FunctionType:
        return None
    if fn.__globals__ is not namespace:
        return (pickle.dumps(fn), None, args) if functions.is_importable(fn) else None
    if fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__ or vars(fn):
        return None
    code = fn.__code__
    reads = used_names.of_function(code).reads
    if functions.annotations_of(fn) or not namespace.keys().isdisjoint(reads):
        return None
    return _pack_bare(code, id(code), fn.__name__, fn.__qualname__), tuple(reads), args


@functools.lru_cache(maxsize=256)
def _pack_bare(code: CodeType, identity: int, name: str, qualname: str) -> bytes:
    namespace = {"__name__": "__main__"}
    function = FunctionType(code, namespace, name)
    function.__qualname__ = qualname
    packer = Packer(namespace, is_outbound=True, keeps_views=False)
    packer.dump(function)
    return pickle.dumps(packer.seal(), 5)


_load_bare = functools.lru_cache(maxsize=256)(packing.load_in_worker)


def _unpack_simple(packed: bytes, absent: tuple[str, ...] | None, args: Any) -> tuple[Any, Any]:
    if absent is None:
        return pickle.loads(packed), args
    namespace = worker_namespace()
    for name in absent:
        namespace.pop(name, None)
    return _load_bare(packed), args
