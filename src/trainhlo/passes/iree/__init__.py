"""Passes that IREE alone needs."""
