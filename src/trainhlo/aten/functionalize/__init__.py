"""Records PyTorch code that has views and in-place writes as a graph that has neither."""
