"""Devices on a Dask cluster: the same worker processes, each under a Dask worker.

    kernel <-socket-> relay <-Dask comm-> scheduler <-Dask comm-> Dask worker <-sockets-> worker

Each of the first four has a folder or a module of its name. A ``RemoteProcess`` in the kernel and a
``WorkerProxy`` in the Dask worker talk to each other, and the two between pass their messages on.
A *context* is the workers that one device has under one Dask worker.
"""
