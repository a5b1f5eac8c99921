"""Importing this package registers the dataset `tfds_cityscapes` with TFDS."""

from tfds_cityscapes.tfds_cityscapes_dataset_builder import Builder

__all__ = ["Builder"]
