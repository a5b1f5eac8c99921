"""Ranking unlabeled images for annotation, by greedy uncertainty-weighted coverage.

An image is a set of patches. A patch's coverage is its maximum cosine similarity to a labeled
patch. Each iteration selects the image that most increases the coverage of all images, weighted by
the models' uncertainty. So a single outlier ranks low, a frequent defect that all models miss ranks
high, and near-duplicate video frames are not selected together.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from omni_tf.config import Size
from omni_tf.datasets.samples import Sample
from omni_tf.models.feature_extraction import ENCODER_THREADS
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage.feature_cache import FeatureCache
from omni_tf.training.batches import load_padded_images, tile_samples

PROJECTION_WIDTH = 192  # wider features are projected to this many channels
PATCHES_PER_IMAGE = 64
MAX_LABELED_PATCHES, MAX_TARGET_PATCHES = 4000, 8000  # over all images
MIN_UNCERTAINTY = 0.05
MEAN_PATCH_IMAGES = 8  # unlabeled images that, with the labeled ones, define the mean patch
MIN_CANDIDATES, CANDIDATES_PER_SUGGESTION = 5000, 10  # a larger pool is subsampled


class Candidate(NamedTuple):
    """The summary of an unlabeled image that ranking needs."""

    patches: np.ndarray  # sampled in proportion to their priority
    coverage: np.ndarray  # each patch's cosine similarity to the nearest labeled patch
    priority: float  # the mean over all the image's patches
    distance: float  # 1 minus the mean coverage of all the image's patches


class Ranker:
    """Ranks images by their features, of shape (patches, channels).

    Features are centered on `mean_patch`.
    """

    def __init__(self, labeled: Sequence[np.ndarray], mean_patch: np.ndarray) -> None:
        self.mean_patch, self.rng = mean_patch, np.random.default_rng(0)
        patch_limit = MAX_LABELED_PATCHES // len(labeled) + 1
        normalized = [
            self._normalize_features(self.rng.permutation(features)[:patch_limit])
            for features in labeled
        ]
        self.labeled_patches = np.concatenate(normalized)

    def _normalize_features(self, features: np.ndarray) -> np.ndarray:
        centered = features.astype(np.float32) - self.mean_patch
        if centered.shape[1] > PROJECTION_WIDTH:
            centered = centered @ _build_projection(centered.shape[1])
        return centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-6)

    def build_candidate(self, features: np.ndarray, uncertainty: np.ndarray) -> Candidate:
        """Return the summary of an image. `uncertainty` has a value in [0, 1] for each patch."""
        patches = self._normalize_features(features)
        coverage = (patches @ self.labeled_patches.T).max(1).clip(0, 1 - 1e-4)
        priority = (1 - coverage.astype(float)) * (MIN_UNCERTAINTY + uncertainty)
        patch_count = min(PATCHES_PER_IMAGE, len(priority))
        indices = self.rng.choice(len(priority), patch_count, p=priority / priority.sum())
        distance = float(1 - coverage.mean())
        return Candidate(patches[indices], coverage[indices], float(priority.mean()), distance)

    def rank_candidates(self, candidates: Sequence[Candidate], count: int) -> list[int]:
        """Return the indices of the best `count` candidates, in order of selection."""
        patch_limit = max(1, MAX_TARGET_PATCHES // len(candidates))
        target_patches = np.concatenate([item.patches[:patch_limit] for item in candidates])
        coverage = np.concatenate([item.coverage[:patch_limit] for item in candidates])
        sizes = np.array([len(item.coverage[:patch_limit]) for item in candidates])
        weights = np.repeat([item.priority for item in candidates] / sizes, sizes) / (1 - coverage)
        similarities = np.array([(item.patches @ target_patches.T).max(0) for item in candidates])
        selected: list[int] = []
        for _ in range(min(count, len(candidates))):
            gains = np.maximum(similarities - coverage, 0) @ weights.astype(np.float32)
            gains[selected] = -1
            selected.append(int(gains.argmax()))
            coverage = np.maximum(coverage, similarities[selected[-1]])
        return selected


@cache
def _build_projection(channels: int) -> np.ndarray:
    """Return a random projection matrix, which approximately preserves cosine similarity."""
    return np.random.default_rng(0).standard_normal((channels, PROJECTION_WIDTH), np.float32)


class Suggestion(NamedTuple):
    sample: Sample
    uncertainty: float
    distance: float


class PatchExtractor:
    """Extracts a frozen encoder's tokens. Without `cache`, the thumbnail is the only patch."""

    def __init__(self, cache: FeatureCache | None, input_size: Size) -> None:
        self.cache, self.input_size = cache, input_size

    def __call__(self, sample: Sample, uncertainty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features of the sample's patches, and the mean `uncertainty` of each."""
        if not self.cache:
            return sample.cache_entry.thumbnail[None], np.array([uncertainty.mean()])
        features, uncertainties = [], []
        patch_size = self.cache.patch_size
        for tile in tile_samples([sample], self.input_size):
            tokens = self.cache.get_features(load_padded_images([tile], 1, self.input_size)[0])
            pooled = uncertainty[tile[1]]
            for axis, side in enumerate(pooled.shape):
                pooled = np.add.reduceat(pooled, range(0, side, patch_size), axis) / patch_size
            features.append(tokens[: len(pooled), : pooled.shape[1]].reshape(pooled.size, -1))
            uncertainties.append(pooled.ravel())
        return np.concatenate(features), np.concatenate(uncertainties)


def compute_pixel_uncertainty(pseudo_labels: Sequence[np.ndarray]) -> np.ndarray:
    """Return 1 where the models disagree, and elsewhere 1 minus the first one's confidence.

    `pseudo_labels` has an array for each model, with the class and the confidence as channels.
    """
    labels, confidence = pseudo_labels[0][..., 0], pseudo_labels[0][..., 1]
    disagree = np.any([label[..., 0] != labels for label in pseudo_labels], axis=0)
    return np.where(disagree, np.float32(1), 1 - confidence / np.float32(255))


def select_suggestions(
    extract_patches: PatchExtractor,
    labeled: Sequence[Sample],
    uncertainties: Iterable[tuple[Sample, np.ndarray]],
    count: int,
) -> list[Suggestion]:
    """Return the `count` best samples to label, from pairs of sample and per-pixel uncertainty."""
    labeled_features = [
        extract_patches(sample, np.zeros(sample.working_size))[0] for sample in labeled
    ]
    extracted = map_in_threads(
        lambda item: (item[0], *extract_patches(*item)), uncertainties, ENCODER_THREADS
    )
    first_items = list(islice(extracted, MEAN_PATCH_IMAGES))
    feature_sets = [*labeled_features, *(features for _, features, _ in first_items)]
    mean_patch = np.mean([item.mean(0, np.float32) for item in feature_sets], axis=0)
    ranker = Ranker(labeled_features, mean_patch)
    suggestions, candidates = [], []
    for sample, features, uncertainty in chain(first_items, extracted):
        candidates.append(ranker.build_candidate(features, uncertainty))
        suggestions.append(Suggestion(sample, float(uncertainty.mean()), candidates[-1].distance))
    return [suggestions[index] for index in ranker.rank_candidates(candidates, count)]
