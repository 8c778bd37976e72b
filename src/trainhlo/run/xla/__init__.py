"""Running a step on XLA, through JAX."""
