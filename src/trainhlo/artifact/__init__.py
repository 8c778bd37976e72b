"""A saved step as data: its signature, state, reference and files. Nothing here needs PyTorch or reads MLIR."""
