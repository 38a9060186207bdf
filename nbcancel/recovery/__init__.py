"""Ends a plain cell that is stuck in native code, and keeps the user's variables.

Native code ends only with its process, so a *recovery* gives that process up and goes on in
another, behind the same connection. It *rolls back* to a snapshot, a fork made before the cell, or
*restarts* in a fresh interpreter from an archive. ``coordinator`` is the kernel's part in this,
``successor`` the snapshot's, and ``restart.boot`` the fresh interpreter's. Whatever else has to
act is a ``Participant``.
"""
