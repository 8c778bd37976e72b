"""Checks a runtime against eager PyTorch's results, and finds out what a step needs or why it fails."""
