"""Runs one call of a step on fake tensors, and records the ops that it dispatches."""
