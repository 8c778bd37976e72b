"""A step function becomes a pure ATen graph. Needs torch, never jax."""
