"""Applying finished models: predictions, test-time views, ensembles and pseudo-labels."""
