"""Rewrites of StableHLO modules."""
