"""Runs the untouched step in eager PyTorch, for the self-check and for `verify`. Start with `record.py`."""
