"""Turns a Python step into a pure graph of ATen ops. Start with `driver.py`."""
