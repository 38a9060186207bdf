"""The caller's side of any worker device, local or remote."""
