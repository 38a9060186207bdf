"""Adapters for libraries that spread work over workers of their own."""
