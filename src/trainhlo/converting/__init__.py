"""Saves a step again, for a chip that lacks ops or for several replicas."""
