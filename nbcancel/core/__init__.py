"""Cancellation, steps and sessions, on the standard library alone."""
