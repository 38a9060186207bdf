"""Points a failed cell to the reset, if an error has ruined CUDA in the kernel."""

from __future__ import annotations

import sys

from IPython.core.interactiveshell import ExecutionResult

from nbcancel._util import suppress_and_log
from nbcancel.adapters import cuda

from .notebook import Notebook

_RESET = (
    "A full reset mends that, and keeps your variables except those on the GPU: "
    "press Reset devices, or run %reset_devices --deep."
)
_RESTART = "Restart the kernel. Under %%step, %reset_devices would be enough."


def after_cell(notebook: Notebook, result: ExecutionResult | None) -> None:
    with suppress_and_log():
        if result is None or result.success:
            return
        is_query = result.info and notebook.cells.is_query(result.info.raw_cell)
        if not is_query and (error := cuda.sticky_error()):
            remedy = _RESET if notebook.coordinator else _RESTART
            print(
                f"nbcancel: CUDA cannot go on in this kernel ({error}). {remedy}", file=sys.stderr
            )
