"""Adapters for the standard library's threads, asyncio tasks and pools."""
