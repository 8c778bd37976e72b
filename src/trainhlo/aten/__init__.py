"""The graph of ATen ops, which are PyTorch's low-level operators. It knows nothing of models or optimizers."""
