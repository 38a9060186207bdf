"""Which values a cell or a call uses and changes, and how they get to another process and back."""

from .calls import pack_call, pack_result, unpack_call, unpack_result
from .errors import pack_error, unpack_error
from .handles import Handle
from .incoming import Incoming
from .namespace import worker_module
from .outgoing import Applied, Outgoing
from .process import apply_process_state, capture_process_state, keep_own_process_state

__all__ = [
    "Applied",
    "Handle",
    "Incoming",
    "Outgoing",
    "apply_process_state",
    "capture_process_state",
    "keep_own_process_state",
    "pack_call",
    "pack_error",
    "pack_result",
    "unpack_call",
    "unpack_error",
    "unpack_result",
    "worker_module",
]
