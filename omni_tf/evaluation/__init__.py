"""Scoring of models and saved predictions, and the comparison of students with their baselines."""
