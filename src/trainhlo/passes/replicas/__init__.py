"""Spreads a step over replicas that each have a share of the batch."""
