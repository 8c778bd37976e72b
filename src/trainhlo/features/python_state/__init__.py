"""Makes state of what a step keeps in Python from one call to the next."""
