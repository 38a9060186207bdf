"""Snapshots: a sleeping fork of the kernel before each plain cell, which can take its place.

    during a cell                      after a force or a crash
    supervisor                         supervisor
    `- kernel                          `- kernel (the former snapshot)
       `- snapshot, asleep

Pickling the variables before each cell would be slow, and would miss those that cannot be pickled.
A fork has them all, and copies only the pages that the cell writes to. It is killed when the cell
ends. If the supervisor calls on it, it makes new sockets and returns from the call that forked it,
into a cell that has yet to begin.

The cell must not be able to tell that a copy exists, so the snapshot lets go of the user's
files and handles no signal. A fork has no other threads and is nobody's parent. ``restore`` mends
what follows from that.
"""
