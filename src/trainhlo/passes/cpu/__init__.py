"""Passes that make a step fast on XLA's CPU back end."""
