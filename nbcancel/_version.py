"""The version, which a remote worker must share with its kernel."""

__version__ = "0.1.0"
