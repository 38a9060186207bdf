"""Connections to databases after a recovery: they go on, are made again, or raise."""
