"""A restart: leaving this interpreter for a fresh one, and starting that from the archive."""
