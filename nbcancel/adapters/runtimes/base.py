"""What nbcancel needs to know about a framework that has a runtime of its own."""

from __future__ import annotations

from typing import Any

from nbcancel.adapters.imports import is_imported


class Runtime:
    """No method imports the framework or starts it; all but ``is_imported`` assume the import."""

    #: As shown to the user.
    name: str
    module: str
    #: The top-level packages that the classes of its values come from.
    packages: frozenset[str] = frozenset()

    def is_imported(self) -> bool:
        return is_imported(self.module)

    def is_live(self) -> bool:
        raise NotImplementedError

    def holds(self, value: object) -> bool:
        """Whether this very object, leaving aside what it contains, needs the runtime."""
        return False

    def to_host(self, value: Any) -> Any:
        """The data of a value that holds the runtime, or ``NotImplemented`` if it has none."""
        return NotImplemented

    def state(self, value: Any) -> Any:
        """Plain data that differs once the value has changed, or ``NotImplemented``."""
        return self.to_host(value)

    def free_caches(self) -> None:
        """Give back memory that no value uses. Only called while the runtime is live."""
