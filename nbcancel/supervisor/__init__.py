"""The supervisor: a small process that owns Jupyter's ports, and runs none of the user's code.

    front ends <-> supervisor <-> kernel <-> workers
                   ports, signals   `- snapshot

A kernel that has crashed, or whose GIL is held, can neither answer a request nor say why. So the
supervisor passes all messages on, remembers the requests that have no answer yet, and watches the
running cell. When the kernel is lost it calls on the snapshot, and front ends stay connected.

As a rule it is the process that Jupyter started, and the kernel is its child. After a late load
the kernel keeps that first pid, with the supervisor beside it, until a recovery leaves ``waiter``
there. ``program`` is the main loop, and ``protocol`` what it and the kernel tell each other. It may
import pyzmq, the standard library, and the layers of nbcancel that need no more than that.
"""
