"""Pose estimation: a position for each joint of one figure."""
