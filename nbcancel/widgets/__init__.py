"""Draws a session, and turns clicks into calls on it."""
