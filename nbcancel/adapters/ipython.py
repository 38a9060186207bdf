"""IPython's shell escapes, which end their command on an interrupt and then carry on."""

from __future__ import annotations

from nbcancel.cancel import scope

from .registry import Adapter

_SHELL_ESCAPES = {
    ("IPython.core.interactiveshell", "system_raw"),
    ("IPython.core.magics.script", "shebang"),
    ("IPython.utils._process_common", "process_handler"),
    ("IPython.utils._process_posix", "getoutput"),
    ("IPython.utils._process_posix", "system"),
}


class ShellEscapeAdapter(Adapter):
    module = "IPython"

    def install(self) -> None:
        scope.swallowers.update(_SHELL_ESCAPES)

    def uninstall(self) -> None:
        scope.swallowers.difference_update(_SHELL_ESCAPES)
