"""Our pickler, which keeps identities, views and the notebook's own functions and classes."""
