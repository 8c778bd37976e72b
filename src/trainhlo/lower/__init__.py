"""A pure ATen graph becomes StableHLO."""
