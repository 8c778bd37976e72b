"""Checking a runtime against eager PyTorch, and finding out what a step needs or why it fails. No torch here."""
