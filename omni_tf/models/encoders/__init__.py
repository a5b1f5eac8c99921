"""The pretrained encoders, and their weights."""
