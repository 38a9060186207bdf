"""The caller's side of workers on this machine: ``cpu`` and ``gpu:N``."""
