"""Checks a runtime, finds out what a step needs or why it fails, and converts or exports it in other ways."""
