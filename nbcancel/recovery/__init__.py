"""Keeps the user's variables when a plain cell is stuck in native code, or has crashed.

Native code ends only with its process, so a *recovery* gives that process up and goes on in
another, behind the same connection. It *rolls back* to a snapshot, a fork made before the cell, or
*restarts* in a fresh interpreter from an archive. ``coordinator`` is the kernel's part in this,
``successor`` the snapshot's, and ``restart.boot`` the fresh interpreter's. All of them have a
``link`` to the supervisor, which ``supervision`` starts. Whatever else has to act is a
``Participant``.
"""
