"""Splits a step over a mesh of devices. Start with `partition.py`."""
