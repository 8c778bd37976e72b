"""Running one call of a step on fake tensors, and recording the ops that it dispatches."""
