"""Reads, edits and writes StableHLO modules with MLIR. Nothing here needs PyTorch."""
