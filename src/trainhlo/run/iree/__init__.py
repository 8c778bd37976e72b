"""Runs a step on IREE."""
