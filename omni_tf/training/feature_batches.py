"""Batches of precomputed features, for training a head on a frozen encoder.

The encoder processes each image once, so augmentations that change the features cannot run at
each step. The labeled images get a fixed number of augmented copies instead, and each step drops
random feature channels; pseudo-labels are predicted from the complete features. A head that also
reads pixels gets them with a random gain per color channel, so that it cannot rely on color alone.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import ClassVar

import numpy as np

from omni_tf.config import Size
from omni_tf.config.recipes import TASK_DEFAULTS
from omni_tf.config.settings import PLANS, Settings, StudentSettings
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.split import select_evenly
from omni_tf.models.feature_extraction import ENCODER_THREADS, FeatureSource
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.tasks.codec import Codec
from omni_tf.training.augmented_copies import iter_augmented_samples
from omni_tf.training.batches import (
    IMAGE_BOXES,
    Batch,
    BoxDistribution,
    SampleTile,
    Shard,
    SubBatch,
    ValidationBatches,
    build_region,
    get_shard_slice,
    load_padded_images,
    load_sub_batch,
    sample_mixing,
    sample_strong_view,
    tile_samples,
)
from omni_tf.training.outliers import compute_similarities, find_outliers

MIN_POOL_SIZE = 20  # unlabeled images
MAX_REFERENCE_TILES = 200  # labeled ones, with which the unlabeled tiles are compared
BALANCED_FRACTION = 0.5  # of the labeled crops, which sample all classes with equal probability
MASKED_FRACTION = 0.25  # of the tokens of a full unlabeled image
MAX_SHIFT = 1 / 8  # as a fraction of a full image's side

# Each position is (tile index, token row, token column).
TokenPositions = Sequence[Sequence[int]]


class TileFeatures:
    """The features of a list of tiles, which are encoded and pinned on construction."""

    def __init__(
        self, source: FeatureSource, tiles: Sequence[SampleTile], input_size: Size
    ) -> None:
        self.source, self.tiles, self.input_size = source, tiles, input_size
        keys = map_in_threads(self._pin_features, range(len(tiles)), ENCODER_THREADS)
        self.keys = list(track_progress(keys, len(tiles), "encoding"))

    def __getitem__(self, index: int) -> np.ndarray:
        read_image = partial(self._load_image, index)
        return self.source.map_features(self.keys[index], self.input_size, read_image)

    def crop_padding(self, index: int) -> np.ndarray:
        """Return the features of the tokens that the tile covers."""
        grid_size = _compute_grid_size(self.tiles[index], self.source.patch_size)
        return self[index][build_region((0, 0), tuple(grid_size))]

    def keep_tiles(self, is_kept: np.ndarray) -> None:
        self.tiles = list(compress(self.tiles, is_kept))
        self.keys = list(compress(self.keys, is_kept))

    def _pin_features(self, index: int) -> object:
        return self.source.pin_features(self._load_image(index))

    def _load_image(self, index: int) -> np.ndarray:
        return load_padded_images([self.tiles[index]], 1, self.input_size)[0]


def compute_default_pool(labeled: Sequence[Sample], input_size: Size, task: str, plan: str) -> int:
    """Return the default unlabeled image count, assuming the image sizes of `labeled`."""
    max_tile_count = TASK_DEFAULTS[task].pool_sizes[get_device().is_gpu] * PLANS[plan].pool_factor
    labeled_tile_count = max(len(tile_samples(labeled, input_size)), 1)
    return max(MIN_POOL_SIZE, int(max_tile_count * len(labeled) / labeled_tile_count))


class FeatureBatches(ABC):
    """Images with their features and labels, as a pure function of seed and step."""

    DROPOUTS: ClassVar[tuple[float, float]]  # channel dropout rates: labeled, unlabeled
    BOXES: ClassVar[BoxDistribution] = IMAGE_BOXES

    def __init__(
        self,
        source: FeatureSource,
        labeled: Sequence[Sample],
        pseudo: Sequence[Sample],
        codec: Codec,
        seed: int,
        student: StudentSettings | None = None,
        shard: Shard = (0, 1),
    ) -> None:
        self.settings, self.seed, self.student, self.shard = codec.settings, seed, student, shard
        input_size, self.shape = self.settings.input_size, self.settings.trained_shape
        self.channels, self.patch_size = source.channels, source.patch_size
        self.class_count = len(codec.classes)
        samples = [*labeled, *iter_augmented_samples(labeled, codec)]
        self.labeled = TileFeatures(source, tile_samples(samples, input_size), input_size)
        self.pseudo = TileFeatures(source, tile_samples(pseudo, input_size), input_size)
        if pseudo and student and not student.reads_store and self.settings.has_tuned_plan:
            self._drop_outliers(len(tile_samples(labeled, input_size)))

    def _drop_outliers(self, labeled_count: int) -> None:
        """Drop the tiles without annotations that resemble none of the first labeled tiles."""
        indices = select_evenly(range(labeled_count), MAX_REFERENCE_TILES)
        similarities = compute_similarities(
            [self.labeled.crop_padding(index) for index in indices],
            map(self.pseudo.crop_padding, range(len(self.pseudo.tiles))),
        )
        is_annotated = np.array([bool(sample.ground_truth) for sample, _ in self.pseudo.tiles])
        is_dropped = find_outliers(similarities) & ~is_annotated
        tiles = compress(self.pseudo.tiles, is_dropped)
        if names := list(dict.fromkeys(sample.name for sample, _ in tiles)):
            logger.warning(
                f"{len(names):,} unlabeled images are unlike all labeled ones, so the student "
                f"skips them: {format_truncated_list(names, 3)}. Labeling one may gain much."
            )
            self.pseudo.keep_tiles(~is_dropped)

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step])
        labeled_count, unlabeled_count = self.settings.get_sub_batch_sizes(self.student, step)
        positions = self._sample_labeled_positions(labeled_count, rng)
        dropout, mix = self.DROPOUTS[0], self.settings.mix_labeled
        labeled = self._build_sub_batch(self.labeled, positions, dropout, mix, False, rng)
        batch = {"labeled": labeled}
        if self.student and unlabeled_count:
            batch["unlabeled"] = self._build_unlabeled(unlabeled_count, self.student, rng)
        return batch

    def _build_unlabeled(
        self, count: int, student: StudentSettings, rng: np.random.Generator
    ) -> SubBatch:
        positions = self._sample_positions(self.pseudo.tiles, count, rng)
        return self._build_sub_batch(
            self.pseudo, positions, self.DROPOUTS[1], student.mix, student.strong, rng
        )

    def _build_sub_batch(
        self,
        source: TileFeatures,
        positions: TokenPositions,
        dropout: float,
        mix: str,
        strong: bool,
        rng: np.random.Generator,
    ) -> SubBatch:
        count = len(positions)
        offsets = self._sample_offsets(count, rng)
        kept = rng.random((count, 1, 1, self.channels), np.float32) >= dropout
        parameters = sample_mixing(mix, count, self.shape, rng, self.BOXES)
        parameters["channels"] = kept / np.float32(1 - dropout)
        gains = rng.uniform(*self.settings.jitter, (count, 1, 1, 3))
        parameters["gains"] = gains.astype(np.float32)
        parameters |= sample_strong_view(count, self.shape, rng) if strong else {}
        # Every host draws all random numbers, and loads only its shard.
        shard_rows = get_shard_slice(count, self.shard)
        sub_batch = self._load_sub_batch(source, positions[shard_rows], offsets[shard_rows])
        return sub_batch | {key: value[shard_rows] for key, value in parameters.items()}

    def _sample_labeled_positions(self, count: int, rng: np.random.Generator) -> TokenPositions:
        return self._sample_positions(self.labeled.tiles, count, rng)

    def _sample_positions(
        self, tiles: Sequence[SampleTile], count: int, rng: np.random.Generator
    ) -> TokenPositions:
        return [
            (index, *rng.integers(_compute_grid_size(tiles[index], self.patch_size)))
            for index in rng.integers(len(tiles), size=count)
        ]

    @abstractmethod
    def _sample_offsets(self, count: int, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def _load_sub_batch(
        self, source: TileFeatures, positions: TokenPositions, offsets: np.ndarray
    ) -> SubBatch: ...


class CropBatches(FeatureBatches):
    """Small crops of tiles. The labeled crops oversample rare classes."""

    DROPOUTS = 0.2, 0.5
    BOXES = BoxDistribution((0.1, 0.45), 1.7, 1.0)  # a smaller box would cover hardly any token

    @cached_property
    def _class_distribution(self) -> tuple[list[list[np.ndarray]], np.ndarray]:
        """Return the token positions of each class, and its sampling probability."""
        positions = _group_positions_by_class(self.labeled.tiles, self.patch_size, self.class_count)
        if not positions:
            raise UserError(
                f"All training masks contain only the ignore index {VOID}. Train on other images."
            )
        token_counts = np.array([sum(map(len, by_tile)) for by_tile in positions])
        proportional = (1 - BALANCED_FRACTION) * token_counts / token_counts.sum()
        return positions, BALANCED_FRACTION / len(token_counts) + proportional

    def _sample_labeled_positions(self, count: int, rng: np.random.Generator) -> TokenPositions:
        positions, probabilities = self._class_distribution
        classes = rng.choice(len(positions), count, p=probabilities)
        # Sample the tile before the token, or zoomed-in copies would be overrepresented.
        tile_tokens = [positions[n][rng.integers(len(positions[n]))] for n in classes]
        return [rng.choice(tokens) for tokens in tile_tokens]

    def _sample_offsets(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the (row, column) of each sampled token within its crop."""
        return rng.integers(np.array(self.shape) // self.patch_size, size=(count, 2))

    def _load_sub_batch(
        self, source: TileFeatures, positions: TokenPositions, offsets: np.ndarray
    ) -> SubBatch:
        tiles, features, crop_grid = [], [], np.array(self.shape) // self.patch_size
        for (index, *position), offset in zip(positions, offsets, strict=True):
            sample, (rows, columns) = tile = source.tiles[index]
            max_corner = np.maximum(_compute_grid_size(tile, self.patch_size) - crop_grid, 0)
            corner = np.clip(position - offset, 0, max_corner)
            features.append(source[index][build_region(corner, crop_grid)])
            pixel_corner = self.patch_size * corner + (rows.start, columns.start)
            tiles.append((sample, build_region(pixel_corner, self.shape)))
        return load_sub_batch(tiles, self.shape) | {"features": np.stack(features)}


class FullImageBatches(FeatureBatches):
    """Full images, whose feature grids are shifted and flipped at each step.

    An encoder pretrained with flips is nearly equivariant to them, so neither needs re-encoding.
    """

    DROPOUTS = 0.3, 0.5

    def _build_unlabeled(
        self, count: int, student: StudentSettings, rng: np.random.Generator
    ) -> SubBatch:
        """Return the unlabeled sub-batch, with a mask that hides random 2x2 token blocks."""
        sub_batch = super()._build_unlabeled(count, student, rng)
        rows, columns = (np.arange(side // self.patch_size) // 2 for side in self.shape)
        blocks = rng.random((count, rows[-1] + 1, columns[-1] + 1, 1)) >= MASKED_FRACTION
        visible = blocks[:, rows[:, None], columns].astype(np.float32)
        return sub_batch | {"token_mask": visible[get_shard_slice(count, self.shard)]}

    def _sample_offsets(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return rows of (y shift, x shift, column direction); the shifts are in tokens."""
        max_shift = np.rint(MAX_SHIFT * np.array(self.shape) / self.patch_size).astype(int)
        flips = rng.random(count) < 0.5 * self.settings.flip
        return np.column_stack(
            [rng.integers(-max_shift, max_shift + 1, (count, 2)), np.where(flips, -1, 1)]
        )

    def _load_sub_batch(
        self, source: TileFeatures, positions: TokenPositions, offsets: np.ndarray
    ) -> SubBatch:
        indices = [position[0] for position in positions]
        rows, columns = map(np.arange, self.shape)
        y_shift, x_shift, directions = offsets.T[..., None]
        columns = np.where(directions > 0, columns, columns[::-1])
        return load_sub_batch([source.tiles[index] for index in indices], self.shape) | {
            "features": np.stack([source[index] for index in indices]),
            "rows": (rows + self.patch_size * y_shift).astype(np.float32),
            "columns": (columns + self.patch_size * x_shift).astype(np.float32),
        }


def _compute_grid_size(tile: SampleTile, patch_size: int) -> np.ndarray:
    """Return the number of token rows and columns that `tile` covers."""
    return np.array([-(-(span.stop - span.start) // patch_size) for span in tile[1]])


def _group_positions_by_class(
    tiles: Sequence[SampleTile], patch_size: int, class_count: int
) -> list[list[np.ndarray]]:
    """Return the positions of the tokens that contain each class, grouped by class and tile.

    All sets of several classes count as one further class.
    """
    positions = defaultdict(list)
    for index, (sample, region) in enumerate(tiles):
        assert sample.labels
        codes = sample.labels(region)
        mask = np.where(codes == VOID, codes, np.minimum(codes, class_count))
        present = np.zeros((256, *_compute_grid_size((sample, region), patch_size)), bool)
        rows, columns = (np.arange(side) // patch_size for side in mask.shape)
        present[mask, rows[:, None], columns] = True
        for label in np.flatnonzero(present[:VOID].any((1, 2))):
            positions[label].append(np.insert(np.argwhere(present[label]), 0, index, axis=1))
    return list(positions.values())


class EncodedValidation(ValidationBatches):
    """Validation batches that include the features of each tile."""

    def __init__(
        self,
        source: FeatureSource,
        samples: Sequence[Sample],
        settings: Settings,
        device_count: int = 1,
        shard: Shard = (0, 1),
    ) -> None:
        # `batch_size` counts crops, and a full image is about a dozen times as large.
        settings = replace(settings, batch_size=2 * device_count)
        super().__init__(samples, settings, device_count, shard)
        self.features = TileFeatures(source, self.tiles, self.input_size)

    def load_tiles(self, indices: np.ndarray) -> SubBatch:
        features = np.stack([self.features[index] for index in indices])
        return super().load_tiles(indices) | {"features": features}
