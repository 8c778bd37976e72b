"""`jit`, which runs an exported step inside the user's own loop. Start with `function.py`."""
