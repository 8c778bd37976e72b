"""Lowers a step's graph of ATen ops to StableHLO, by tracing one JAX function for each op."""
