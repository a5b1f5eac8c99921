"""Stored augmentations of the labeled images, for a head whose frozen encoder runs only once.

Encoding is the main cost, so a copy for a head that trains on crops is a mosaic of windows, each
with its own zoom, flip and colors. The windows favor rare classes, which random ones would miss.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, islice

import keras
import numpy as np
from keras import ops

from omni_tf.config import Range
from omni_tf.config.settings import SIZE_MULTIPLE, SPARSE_IMAGES_PER_MASK, Settings
from omni_tf.datasets.augmentation import augment_images, get_window
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.decoding.cache import InMemoryImage
from omni_tf.datasets.decoding.images import DecodedImage
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.split import GOLDEN_RATIO
from omni_tf.models.feature_extraction import ENCODER_THREADS
from omni_tf.runtime.backend import Tensor, compile_layer
from omni_tf.runtime.files import derive_seed
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.tasks.codec import Codec
from omni_tf.training.batches import (
    SubBatch,
    TrainingBatches,
    build_region,
    load_sub_batch,
    sample_angles,
)

MOSAIC_SIDE = 2  # in windows
WINDOW_COUNT = MOSAIC_SIDE**2
ANCHOR_COUNT = 1024  # by image
MIN_CLASS_AREA = 256  # in the weights of anchors, so that a few stray pixels cannot take them all
ANCHOR_POSITION = (0.15, 0.85)  # within its window, as a fraction of each side


class Augmenter(keras.Layer):
    """Applies the augmentation parameters of a sub-batch to its images and labels."""

    def __init__(self, codec: Codec) -> None:
        super().__init__(dtype="float32")
        self.codec = codec
        self.built = True

    def call(self, sub_batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        window = get_window(sub_batch)
        assert window
        images = ops.cast(ops.round(augment_images(sub_batch)), "uint8")
        return images, self.codec.warp_labels(sub_batch["labels"], window)


def iter_augmented_samples(labeled: Sequence[Sample], codec: Codec) -> Iterator[Sample]:
    """Yield `settings.augmented_copies` augmented samples, cycling through `labeled`.

    An image's copies depend only on it and its labels, so all models, seeds and folds share their
    features, and so does a run with additional labeled images.
    """
    settings, augmenter = codec.settings, compile_layer(Augmenter(codec), has_convolutions=False)
    sources = sorted(labeled, key=lambda sample: sample.digest)
    get_anchors = cache(lambda index: sample_anchors(sources[index]))

    def augment_sample(indices: tuple[int, int]) -> Sample:
        copy_index, source_index = indices
        source = sources[source_index]
        if settings.has_tuned_plan:
            sub_batch = _sample_windows(source, get_anchors(source_index), copy_index, settings)
        else:
            sub_batch = _sample_full_image(source, copy_index, settings)
        image, labels = (
            _join_windows(ops.convert_to_numpy(windows), settings)
            for windows in augmenter(sub_batch)
        )
        entry = source.cache_entry
        decoded = DecodedImage(image, settings.input_size, entry.thumbnail)
        cache_entry = InMemoryImage(entry.source, entry.resolution, decoded)
        assert source.labels
        augmented_labels = replace(source.labels, read=labels.__getitem__)
        return Sample(source.example, cache_entry, labels=augmented_labels)

    copies = islice(_iter_copy_indices(sources), settings.augmented_copies)
    return map_in_threads(augment_sample, copies, ENCODER_THREADS)


def _iter_copy_indices(sources: Sequence[Sample]) -> Iterator[tuple[int, int]]:
    """Yield (copy index, source index) without end. A mask gets more copies than sparse labels."""
    periods = [SPARSE_IMAGES_PER_MASK if source.has_sparse_labels else 1 for source in sources]
    for cycle in count() if sources else ():
        yield from ((cycle // p, index) for index, p in enumerate(periods) if not cycle % p)


def sample_anchors(sample: Sample) -> np.ndarray:
    """Return ANCHOR_COUNT rows of (y, x). A class's probability is its area to the power -0.5."""
    assert sample.labels
    mask, rng = sample.labels(), np.random.default_rng(derive_seed(sample.digest))
    areas = np.bincount(mask.ravel())
    classes = np.flatnonzero(areas[:VOID]).tolist() or [VOID]
    weights = np.maximum(areas[classes], MIN_CLASS_AREA) ** -0.5
    counts = rng.multinomial(ANCHOR_COUNT, weights / weights.sum())
    indices = [
        rng.choice(np.flatnonzero(mask == label), anchor_count)
        for label, anchor_count in zip(classes, counts, strict=True)
    ]
    return np.column_stack(np.unravel_index(rng.permutation(np.concatenate(indices)), mask.shape))


def _sample_windows(
    source: Sample, anchors: np.ndarray, copy_index: int, settings: Settings
) -> SubBatch:
    """Return the sub-batch of one mosaic's windows, each around an anchor."""
    seed, input_size = derive_seed(source.digest), np.array(settings.input_size)
    rng = np.random.default_rng([seed, copy_index])
    # Whole patches, so that no token spans two windows.
    window_size = -(-input_size // (MOSAIC_SIDE * SIZE_MULTIPLE)) * SIZE_MULTIPLE
    covered = np.minimum(source.working_size, input_size)
    tiles, rows, columns = [], [], []
    for index in range(WINDOW_COUNT * copy_index, WINDOW_COUNT * (copy_index + 1)):
        anchor, zoom = anchors[index % ANCHOR_COUNT], _choose_zoom(seed + index, settings.zoom)
        corner = np.clip(anchor - covered // 2, 0, source.working_size - covered)
        tiles.append((source, build_region(corner, settings.input_size)))
        extent = window_size / zoom
        start = anchor - corner - extent * rng.uniform(*ANCHOR_POSITION, 2)
        start = np.clip(start, np.minimum(covered - extent, 0), np.maximum(covered - extent, 0))
        y, x = (
            round(first) + (np.arange(side) + 0.5) / zoom - 0.5  # so that zoom 1 does not blur
            for first, side in zip(start, window_size, strict=True)
        )
        rows.append(y)
        columns.append(x[::-1] if rng.random() < 0.5 * settings.flip else x)
    parameters = {"rows": np.array(rows, np.float32), "columns": np.array(columns, np.float32)}
    if settings.jitter != (1, 1):
        parameters["jitter"] = rng.uniform(*settings.jitter, (WINDOW_COUNT, 4)).astype(np.float32)
    if settings.rotation:
        parameters["angles"] = sample_angles(WINDOW_COUNT, settings.rotation, rng)
    return load_sub_batch(tiles, settings.input_size) | parameters


def _sample_full_image(source: Sample, copy_index: int, settings: Settings) -> SubBatch:
    seed = derive_seed(source.digest)
    zoom = _choose_zoom(seed + copy_index, settings.zoom)
    single_settings = replace(settings, batch_size=1, mix_labeled="none", zoom=(zoom, zoom))
    return TrainingBatches([source], [], single_settings, seed)(copy_index)["labeled"]


def _join_windows(windows: np.ndarray, settings: Settings) -> np.ndarray:
    """Return the mosaic of the windows' pixels or labels, or the only window."""
    if len(windows) == 1:
        return windows[0]
    mosaic = np.vstack([np.hstack(list(row)) for row in np.split(windows, MOSAIC_SIDE)])
    return mosaic[build_region((0, 0), settings.input_size)]


def _choose_zoom(index: int, bounds: Range) -> float:
    """Return a zoom within `bounds`: nearest to 1 for an even `index`, else log-uniform."""
    low, high = bounds
    if index % 2 == 0:
        return min(max(1, low), high)
    return low * (high / low) ** (index // 2 * GOLDEN_RATIO % 1)
