"""Gives fixed shapes to tensors whose shape or position depends on data. Start with `padding.py`."""
