"""Watches what a call of the step does beyond its state: to its arguments, and to files."""
