"""Runs a step on XLA, through JAX."""
