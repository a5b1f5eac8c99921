"""Find the unlabeled images that resemble no labeled image, such as those of another stain.

A head's predictions for them are arbitrary, and training on them makes its errors confident.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from omni_tf.datasets.split import select_evenly

QUERY_TOKEN_COUNT, REFERENCE_TOKEN_COUNT = 96, 1536  # of each unlabeled image; of all labeled ones
MIN_IMAGE_COUNT = 20  # below it, the quartiles are unreliable
FENCE_WIDTH = 1.5  # in interquartile ranges, as in Tukey's rule


def sample_tokens(features: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` evenly spread tokens of a feature grid, as unit vectors.

    They have the last quarter of the channels, since earlier layers also separate similar images.
    """
    height, width, channels = features.shape
    rows, columns = np.divmod(select_evenly(range(height * width), count), width)
    tokens = features[rows, columns, 3 * channels // 4 :].astype(np.float32)
    return tokens / np.maximum(np.linalg.norm(tokens, axis=1, keepdims=True), 1e-6)


def compute_similarities(
    labeled: Sequence[np.ndarray], unlabeled: Iterable[np.ndarray]
) -> np.ndarray:
    """Return, for each unlabeled grid, its tokens' mean cosine to the nearest labeled token."""
    token_count = -(-REFERENCE_TOKEN_COUNT // len(labeled))
    reference = np.concatenate([sample_tokens(grid, token_count) for grid in labeled])
    queries = (sample_tokens(grid, QUERY_TOKEN_COUNT) for grid in unlabeled)
    return np.array([(tokens @ reference.T).max(1).mean() for tokens in queries])


def find_outliers(similarities: np.ndarray) -> np.ndarray:
    """Return whether each similarity is below Tukey's lower fence. At most a quarter can be."""
    if len(similarities) < MIN_IMAGE_COUNT:
        return np.zeros(len(similarities), bool)
    low, high = np.quantile(similarities, [0.25, 0.75])
    return similarities < low - FENCE_WIDTH * (high - low)
