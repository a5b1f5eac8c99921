"""The networks, and their optimized forms for training and inference.

A network maps RGB in 0..255, with sides that are multiples of 16, to class probabilities.
"""
