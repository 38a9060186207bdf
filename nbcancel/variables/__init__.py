"""Which values a cell or a call uses and changes, and how they get to another process and back.

Each folder imports only from those below it:

    archive/   a whole notebook in a file, for a restart
    transfer/  the two sides of a ``%%step`` cell and of a call. Start here.
    changes/   finds what a cell changed in place, and repeats that
    state/     takes along modules, settings and the environment
    handles/   values that stay in a worker
    pickling/  our pickler
    settings/  what the notebook has set in libraries
    modules/   what code uses, and the user's own modules
"""

from .handles.residents import reachable_from
from .modules import origins, used_names
from .modules.main_module import worker_module
from .pickling.packing import HoldsRuntime, Packer, Pickled, Unpacker
from .pickling.reducers import tensors
from .pickling.reducers.sides import Receiver
from .settings import randomness
from .settings.detection.tracking import tracker
from .settings.randomness import RandomStreams
from .settings.store import Place, notebook_settings
from .state.process_state import process
from .state.selection import identify
from .transfer.calls import pack_call, pack_result, unpack_call, unpack_result
from .transfer.exceptions import pack_error, unpack_error
from .transfer.kernel_side import KernelSide
from .transfer.worker_side import WorkerSide

__all__ = [
    "HoldsRuntime", "KernelSide", "Packer", "Pickled", "Place", "RandomStreams", "Receiver",
    "Unpacker", "WorkerSide", "identify", "notebook_settings", "origins", "pack_call", "pack_error",
    "pack_result", "process", "randomness", "reachable_from", "tensors", "tracker", "unpack_call",
    "unpack_error", "unpack_result", "used_names", "worker_module",
]  # fmt: skip
