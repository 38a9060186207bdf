"""A notebook in a file: its variables, its own modules, and its settings.

Invariant: a value that fails or hangs costs only itself. Each is packed alone first. Those that
share objects or memory are then packed together, so that aliases and views survive, and every such
group is loaded apart from the others.

The file is a row of pickles: a ``Header``, each ``ValueGroup``, and None. It is for
an interpreter of the same Python on the same machine, and is never stored.
"""

from .contents import Archive, Extras, Header
from .loading import Loader
from .writing import RuntimesGo, pack

__all__ = ["Archive", "Extras", "Header", "Loader", "RuntimesGo", "pack"]
