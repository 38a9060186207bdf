"""Devices on a Dask cluster: the same worker processes, each under a Dask worker.

    kernel <-socket-> relay <-Dask comm-> scheduler's hub <-Dask comm-> Dask worker's host -> worker

In the kernel, ``cluster`` names the devices, ``device`` places their workers, ``process`` stands in
for each, and ``connection`` talks to the ``relay``. ``hub`` and ``host`` are Dask plugins, and
``hosted`` is the far end of ``process``. The kernel itself never imports Dask.
"""
