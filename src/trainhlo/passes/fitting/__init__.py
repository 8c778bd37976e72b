"""Rewrites the ops that a chip lacks with those that it has. `search.py` chooses among the rules of the rest."""
