"""Faster forms of the networks, with the same weights and results."""
