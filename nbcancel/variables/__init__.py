"""Which values a cell or a call uses and changes, and how they get to another process and back."""

from . import process
from .calls import pack_call, pack_result, unpack_call, unpack_result
from .errors import pack_error, unpack_error
from .incoming import WorkerSide, reply_again
from .modules import origins
from .namespace import worker_module
from .outgoing import KernelSide
from .packing import HoldsRuntime, Packer, Pickled, Unpacker
from .places import Place
from .process import capture_process_state, keep_own_process_state
from .randomness import Streams
from .receiver import Receiver
from .residents import reachable_from
from .table import settings
from .tracking import tracker

__all__ = [
    "HoldsRuntime", "KernelSide", "Packer", "Pickled", "Place", "Receiver", "Streams", "Unpacker",
    "WorkerSide", "capture_process_state", "keep_own_process_state", "origins", "pack_call",
    "pack_error", "pack_result", "process", "reachable_from", "reply_again", "settings", "tracker",
    "unpack_call", "unpack_error", "unpack_result", "worker_module",
]  # fmt: skip
