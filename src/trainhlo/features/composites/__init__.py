"""Keeps chosen regions of a step whole, so that each becomes one `stablehlo.composite`."""
