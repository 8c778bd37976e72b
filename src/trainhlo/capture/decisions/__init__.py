"""Answers the questions that Python asks about data while a step is traced. Start with `answers.py`."""
