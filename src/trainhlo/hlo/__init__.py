"""Helpers for reading, editing and writing StableHLO modules with MLIR. No torch here."""
