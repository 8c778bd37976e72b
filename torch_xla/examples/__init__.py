"""Recipes for training with torch_xla. `python -m torch_xla.examples` lists them. Their helpers are in `support/`."""
