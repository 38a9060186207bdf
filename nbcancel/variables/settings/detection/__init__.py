"""Finds the settings that ``libraries`` does not list, by watching imports and reading code."""
