"""Checks that refuse a step which a pure program could not follow."""
