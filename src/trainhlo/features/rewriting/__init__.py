"""Rewrites the syntax tree of the functions that meet traced values. Start with `functions.py`."""
