"""Trainers of other libraries that take their steps through `jit`. Each module is imported only on request."""
