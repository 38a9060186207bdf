"""What runs in the Dask scheduler. It is sent there as source, and may not import nbcancel."""
