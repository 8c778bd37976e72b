"""Working with the user's live PyTorch objects: finding, naming, running and restoring them. Nothing is traced here."""
