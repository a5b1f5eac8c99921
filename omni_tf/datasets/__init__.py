"""Read, decode, validate and split data sets."""
