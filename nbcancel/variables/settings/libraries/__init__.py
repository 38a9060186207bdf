"""How the settings of the libraries that we know are read and written. Add new ones here."""

from . import logs, python, scientific, seeds

#: By the name that the user is told.
LIBRARIES = python.LIBRARIES | logs.LIBRARIES | scientific.LIBRARIES | seeds.LIBRARIES
