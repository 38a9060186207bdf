"""The part of a remote device that runs in the kernel, which never imports Dask."""
