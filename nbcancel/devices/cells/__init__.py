"""Runs a notebook's cell in a worker, as IPython would in the kernel."""
