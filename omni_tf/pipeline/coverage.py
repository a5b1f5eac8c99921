"""Choosing the first images to label, by greedy coverage of clusters of patches.

A cluster's weight is the square root of its size, and its value grows with the logarithm of its
selected patches. So a rare kind of object soon outweighs more examples of a frequent one.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from omni_tf.datasets.samples import Sample
from omni_tf.models.feature_extraction import ENCODER_THREADS
from omni_tf.pipeline.active_learning import Suggestion
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.parallel import map_in_threads

CLUSTER_COUNT = 256
MAX_CLUSTERED_PATCHES = 50_000  # over all images
SATURATION_PATCHES = 4  # the count at which a cluster's value turns from linear to logarithmic


def select_covering_samples(
    read_patches: Callable[[Sample], np.ndarray], samples: Sequence[Sample], count: int
) -> list[Suggestion]:
    """Return `count` samples in order. `read_patches` gives features of shape (N, channels).

    A suggestion's distance is the fraction of its patches in clusters that earlier ones lack.
    """
    # Imported here, since it is slow to import and most commands do not need it.
    from scipy.cluster.vq import kmeans2, vq

    def read_unit_vectors(sample: Sample) -> np.ndarray:
        patches = read_patches(sample).astype(np.float32)
        return patches / (np.linalg.norm(patches, axis=1, keepdims=True) + 1e-6)

    rng, patch_limit = np.random.default_rng(0), MAX_CLUSTERED_PATCHES // len(samples) + 1
    encoded = map_in_threads(read_unit_vectors, samples, ENCODER_THREADS)
    tracked = track_progress(encoded, len(samples), "encoding")
    subset = np.concatenate([rng.permutation(patches)[:patch_limit].copy() for patches in tracked])
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is harmless
        centers, _ = kmeans2(subset, min(CLUSTER_COUNT, len(subset)), minit="points", rng=rng)
    clusters = (vq(read_unit_vectors(sample), centers)[0] for sample in samples)
    histograms = np.array([np.bincount(indices, minlength=len(centers)) for indices in clusters])

    suggestions, is_covered = [], np.zeros(len(centers), bool)
    for index in rank_histograms(histograms, count):
        distance = histograms[index, ~is_covered].sum() / histograms[index].sum()
        suggestions.append(Suggestion(samples[index], 0.0, float(distance)))
        is_covered |= histograms[index] > 0
    return suggestions


def rank_histograms(histograms: np.ndarray, count: int) -> list[int]:
    """Return the indices of `count` rows of patch counts by (image, cluster), best first."""
    weights, covered = np.sqrt(histograms.sum(0)), np.zeros(histograms.shape[1])
    selected: list[int] = []
    for _ in range(min(count, len(histograms))):
        values = np.log1p((covered + histograms) / SATURATION_PATCHES) @ weights
        values[selected] = -1
        selected.append(int(values.argmax()))
        covered += histograms[selected[-1]]
    return selected
