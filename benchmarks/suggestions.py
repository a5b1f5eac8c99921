"""Compares the images that `suggest --data` chooses with random ones, for docs/labeling.md.

    python benchmarks/suggestions.py --data DIR

DIR is that of fields.py. Each selection trains a linear classifier on the encoder's last layer,
which is cheap enough for many random draws. Scores are mIoU on val, at a quarter of the size.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import tyro
from PIL import Image
from scipy.optimize import minimize
from scipy.special import log_softmax

from omni_tf.config import TrainOptions
from omni_tf.datasets.samples import Sample
from omni_tf.runtime.startup import enable_onednn, start_keras

STRIDE, L2_PENALTY, ITERATIONS = 4, 1e-3, 40

FeatureReader = Callable[[Sample], np.ndarray]  # returns (rows, columns, channels)


def load_field(directory: Path) -> tuple[Sequence[Sample], Sequence[Sample], int, FeatureReader]:
    """Return the training samples, the val samples, the class count and their features."""
    from omni_tf.config.resolution.network import TrainingContext
    from omni_tf.config.resolution.settings import build_teacher_settings
    from omni_tf.models.catalog import load_pretrained
    from omni_tf.models.feature_extraction import build_feature_cache
    from omni_tf.pipeline.preparation import read_split
    from omni_tf.runtime.backend import get_device
    from omni_tf.storage.request_resolution import build_training_request
    from omni_tf.training.batches import load_padded_images, tile_samples
    from omni_tf.training.networks import create_network

    with tempfile.TemporaryDirectory() as run:
        options = TrainOptions(data=(str(directory),), run=Path(run), model="dinov2", frozen=True)
        geometry, split = read_split(options, build_training_request(options))
    classes, device = split.dataset.classes, get_device()
    settings = build_teacher_settings(options, geometry, TrainingContext(classes.task, 1, device))
    network = create_network(settings, classes)
    load_pretrained(network, "small", None)
    features = build_feature_cache(network, device.precision)

    def read_features(sample: Sample) -> np.ndarray:
        tiles = tile_samples([sample], settings.input_size)
        (image,) = load_padded_images(tiles, len(tiles), settings.input_size)
        return features.get_features(image)[..., -features.channels // 4 :].astype(np.float32)

    return split.labeled, split.val, len(classes), read_features


def read_mask(sample: Sample, grid: tuple[int, ...]) -> np.ndarray:
    """Return the mask at STRIDE, padded to `grid` patches."""
    mask = sample.labels.read_padded((slice(None), slice(None)), (16 * grid[0], 16 * grid[1]))
    return mask[STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]


def fit_classifier(samples: Sequence[Sample], class_count: int, read: FeatureReader) -> np.ndarray:
    """Return the weights of a softmax regression onto each patch's class fractions."""
    grids = np.stack([read(sample) for sample in samples])
    count, rows, columns, channels = grids.shape
    masks = np.stack([read_mask(sample, (rows, columns)) for sample in samples])
    one_hot = masks[..., None] == np.arange(class_count)
    by_patch = one_hot.reshape(count, rows, -1, columns, 16 // STRIDE, class_count)
    targets = by_patch.sum((2, 4), np.float32).reshape(-1, class_count)
    targets /= np.sqrt(targets.sum(0) + 1)  # rare classes count as much in mIoU as frequent ones
    targets /= targets.sum()
    inputs = grids.reshape(-1, channels)

    def compute_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        weights = vector.reshape(channels, class_count).astype(np.float32)
        log_p = log_softmax(inputs @ weights, axis=1)
        gradient = inputs.T @ (np.exp(log_p) * targets.sum(1, keepdims=True) - targets)
        loss = -np.sum(targets * log_p, dtype=float) + L2_PENALTY * (vector @ vector)
        return loss, gradient.ravel() + 2 * L2_PENALTY * vector

    initial, options = np.zeros(channels * class_count), {"maxiter": ITERATIONS}
    result = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(channels, class_count).astype(np.float32)


def compute_miou(weights: np.ndarray, val: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    class_count, confusion = weights.shape[1], 0
    for features, mask in val:
        planes = map(Image.fromarray, np.moveaxis(features @ weights, -1, 0))
        logits = [plane.resize(mask.shape[::-1], Image.Resampling.BILINEAR) for plane in planes]
        pairs = (class_count * mask.astype(int) + np.argmax(logits, 0))[mask < class_count]
        confusion += np.bincount(pairs, minlength=class_count**2).reshape(class_count, -1)
    hits = np.diag(confusion)
    return 100 * np.nanmean(hits / (confusion.sum(0) + confusion.sum(1) - hits))


def main(
    data: Path,
    fields: Sequence[str] = ("camvid", "cracks", "leaves", "nuclei"),
    count: int = 13,
    draws: int = 10,
) -> None:
    enable_onednn()
    start_keras()
    from omni_tf.pipeline.coverage import select_covering_samples

    def measure_field(field: str) -> str:
        train, val, class_count, read_uncached = load_field(data / field)
        by_name = {sample.name: sample for sample in (*train, *val)}
        read_by_name = cache(lambda name: read_uncached(by_name[name]))

        def read(sample: Sample) -> np.ndarray:
            return read_by_name(sample.name)

        def score_selection(samples: Sequence[Sample]) -> float:
            return compute_miou(fit_classifier(samples, class_count, read), val_arrays)

        val_arrays = [(read(sample), read_mask(sample, read(sample).shape)) for sample in val]
        suggestions = select_covering_samples(lambda s: np.vstack(read(s)), train, count)
        suggested = score_selection([suggestion.sample for suggestion in suggestions])
        orders = (np.random.default_rng(seed).permutation(len(train)) for seed in range(draws))
        scores = [score_selection([train[n] for n in order[:count]]) for order in orders]
        spread = f"{min(scores):.1f} to {max(scores):.1f}"
        return f"| {field} | {suggested:.1f} | {np.mean(scores):.1f} | {spread} |"

    print("| | Suggested | Random, mean | Random, range |")
    for field in fields:
        print(measure_field(field), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
