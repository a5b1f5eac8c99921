"""The task-specific code for segmentation and pose. Only `catalog` selects between the two."""
