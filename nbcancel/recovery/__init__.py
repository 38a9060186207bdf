"""Ends a plain cell that is stuck in native code, and keeps the user's variables.

Native code ends only with its process, so the notebook moves to another one behind the same
connection: it *resumes* from a fork made before the cell, or is *carried* to a fresh interpreter.
"""
