"""The messages between a worker and its caller, and the connections that carry them."""
