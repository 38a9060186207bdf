"""Snapshots: a sleeping fork of the kernel before each plain cell, which can take its place.

    before a force                     after it
    Jupyter                            Jupyter
    `- kernel (first pid), stuck       `- waiter (first pid)
       `- snapshot, asleep                `- kernel (the former snapshot)

Pickling the variables before each cell would be slow, and would miss those that cannot be pickled.
A fork has them all, and copies only the pages that the cell writes to. It is killed when the cell
ends. If the cell is forced and does not answer, the snapshot ends the kernel, binds the same ports
and returns from the call that forked it, into a cell that has yet to begin.

Three things make this hard. The cell must not be able to tell that a copy exists, so the snapshot
lets go of the user's descriptors and handles no signal. A kernel whose GIL is held can decide
nothing, so the snapshot itself counts presses of Stop and watches the deadline. And Jupyter takes
the end of the first pid for a death, so that process is turned into a waiter, and not killed.

A fork has no other threads and is nobody's parent. ``restore`` mends what follows from that.
"""
