"""The intensity range of training data in which 8-bit and high-bit-depth images are mixed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from omni_tf.config.settings import Levels
from omni_tf.datasets.decoding.bands import is_standard_image
from omni_tf.datasets.decoding.bit_depth import infer_bit_depth
from omni_tf.datasets.decoding.images import DECODING_ERRORS, Resolution, read_image, read_values

SAMPLE_SIZE = (64, 64)
PERCENTILES = np.arange(5, 100, 5)


def align_with_8_bit_images(levels: Levels, paths: Sequence[Path]) -> Levels:
    """Return `levels` or the full scale, whichever better matches the 8-bit images in `paths`.

    8-bit images pass unchanged. Those from a camera span the full scale of the sensor, while
    those that `suggest` exported span the measured range, and only their intensities differ.
    """
    if not levels.ranges or levels.bands:
        return levels
    high_depth_paths, standard_paths, bit_depth = [], [], 8
    for path in paths:
        with suppress(*DECODING_ERRORS):  # decoding it for training reports the error
            values = read_values(path, all_bands=False)
            if values is None or is_standard_image(values):
                standard_paths.append(path)
                continue
            values = np.nan_to_num(values)
            has_fractions = values.max() > 1 and np.any(values % 1)
            if values.min() < 0 or values.max() > 65535 or has_fractions:
                return levels  # physical units have no full scale
            high_depth_paths.append(path)
            bit_depth = max(bit_depth, infer_bit_depth(values.astype("u2")))
    if not (high_depth_paths and (expected := _compute_percentiles(standard_paths, levels)).size):
        return levels
    max_value = 1 if levels.ranges[0][1] <= 1 else 2**bit_depth - 1
    full_scale = replace(levels, ranges=((0.0, float(max_value)),))

    def compute_mismatch(candidate: Levels) -> float:
        return np.abs(_compute_percentiles(high_depth_paths, candidate) - expected).sum()

    return min(levels, full_scale, key=compute_mismatch)


def _compute_percentiles(paths: Sequence[Path], levels: Levels) -> np.ndarray:
    samples, resolution = [], Resolution(SAMPLE_SIZE, "nearest", levels)
    for path in paths:
        with suppress(*DECODING_ERRORS):
            samples.append(read_image(path, resolution).pixels.ravel())
    return np.percentile(np.concatenate(samples), PERCENTILES) if samples else np.empty(0)
