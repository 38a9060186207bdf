"""What nbcancel knows about other libraries: how to stop their work, and their runtimes.

``registry`` installs each adapter, and ``ownership`` decides whose the work is that it sees start.
"""
