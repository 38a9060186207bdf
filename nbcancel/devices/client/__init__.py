"""The caller's side of a worker device."""
