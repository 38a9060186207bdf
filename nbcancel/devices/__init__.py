"""Worker processes that can be killed, and the session that owns them.

The *caller* is the process that has the session: a kernel, or a script. Its side of a device is in
``client``, which ``local`` and ``remote`` complete. ``spawn`` starts workers, ``worker`` and
``cells`` run inside them, and ``wire`` is what the two sides share.
"""
