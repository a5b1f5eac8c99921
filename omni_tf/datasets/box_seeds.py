"""Choose the pixels in a box that belong to its object, as the positive examples of its class.

The sets of allowed classes alone would be satisfied by a model that predicts only background.
"""

import numpy as np

from omni_tf.datasets.samples import Region

MIN_MARGIN, MARGIN_FRACTION = 4, 0.15  # of the band around a box, which shows the background
LEVEL_COUNT = 12  # of each color channel, between its extremes around the box
MIN_OBJECT_PROBABILITY = 0.85  # a background color has at most 0.5
CENTER_WEIGHT = 0.1  # breaks ties, and decides where the colors do not


def expand_window(window: Region) -> Region:
    """Return `window` with the band around it."""
    margin = max(MIN_MARGIN, round(MARGIN_FRACTION * min(s.stop - s.start for s in window)))
    rows, columns = (slice(max(s.start - margin, 0), s.stop + margin) for s in window)
    return rows, columns


def select_seeds(pixels: np.ndarray, is_inside: np.ndarray, is_outside: np.ndarray) -> np.ndarray:
    """Return which of the `is_inside` pixels are the object. `is_outside` ones are not.

    The object has the colors that occur only inside. It also touches each side, and so has a pixel
    in every row and column, for which the one with the likeliest color is taken.
    """
    from scipy import ndimage

    if not is_outside.any():  # nothing shows the colors of the background
        return np.zeros_like(is_inside)
    low, high = pixels.min((0, 1)).astype(int), pixels.max((0, 1)).astype(int)
    bins = tuple(np.moveaxis((pixels - low) * LEVEL_COUNT // (high - low + 1), -1, 0))
    bin_indices = np.ravel_multi_index(bins, (LEVEL_COUNT,) * 3)

    def compute_density(is_selected: np.ndarray) -> np.ndarray:
        counts = np.bincount(bin_indices[is_selected], minlength=LEVEL_COUNT**3)
        smoothed = ndimage.gaussian_filter(counts.reshape((LEVEL_COUNT,) * 3) / 1, 0.5)
        return smoothed[bins] / max(is_selected.sum(), 1)

    inside_density, outside_density = map(compute_density, (is_inside, is_outside))
    probabilities = inside_density / np.maximum(inside_density + outside_density, 1e-12)
    is_seed = is_inside & (probabilities >= MIN_OBJECT_PROBABILITY)

    depth = ndimage.distance_transform_cdt(np.pad(is_inside, 1))[1:-1, 1:-1]
    scores = np.where(is_inside, probabilities + CENTER_WEIGHT * depth / max(depth.max(), 1), -1)
    rows, columns = np.flatnonzero(is_inside.any(1)), np.flatnonzero(is_inside.any(0))
    is_seed[rows, scores[rows].argmax(1)] = True
    is_seed[scores[:, columns].argmax(0), columns] = True
    return is_seed
