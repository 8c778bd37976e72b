"""What a training loop does between calls, with both a state and the PyTorch objects at hand."""
