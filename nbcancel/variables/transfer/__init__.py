"""Takes a job's variables to a worker and its results back. ``calls`` does that for a function.

For a ``%%step`` cell:

    kernel                               worker
    KernelSide()  ------ Request ----->  WorkerSide()
      answer()    <-- large arrays, --   the cell runs
                      late names
      apply()     <------ Reply ------     reply()
"""
