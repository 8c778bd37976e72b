"""Finds, names, runs and restores the user's live PyTorch objects. Nothing is traced here."""
