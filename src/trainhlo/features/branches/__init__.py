"""Traces both sides of each branch on data, and joins them. Start with `statements.py`."""
