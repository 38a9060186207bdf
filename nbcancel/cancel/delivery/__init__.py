"""How an exception gets into a thread or task that is busy."""
