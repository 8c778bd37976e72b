"""Compiles and runs a step on a runtime: XLA, IREE, StableHLO's interpreter or the user's own."""
