"""The objective, the training loop and its checkpoints."""
