"""Keeps widgets working while a cell is busy: clicks on our buttons, and a reloaded page."""
