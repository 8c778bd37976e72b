"""Finds, names, watches and restores the user's Python objects. Nothing is traced here."""
