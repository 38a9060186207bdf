"""What the notebook has set in the interpreter and in libraries."""

from . import data, frameworks, interpreter, logs, seeds
from .library import Library

#: By the name that the user is told.
LIBRARIES: dict[str, Library] = {
    name: library
    for group in (interpreter, logs, data, frameworks, seeds)
    for name, library in group.LIBRARIES.items()
}
