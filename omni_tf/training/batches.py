"""Batches as pure functions of seed and step, with the random draws of each augmentation."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from omni_tf.config import Range, Size
from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets.samples import Region, Sample
from omni_tf.datasets.tiles import compute_tiles

SubBatch = dict[str, np.ndarray]  # each array has one row per image
Batch = dict[str, SubBatch]  # `labeled` and optionally `unlabeled`; or `validation`
SampleTile = tuple[Sample, Region]
Shard = tuple[int, int]  # (host index, host count)

REFERENCE_SIDE = 513  # the crop side for which the papers specify their sigmas
COW_SIGMA, BLUR_SIGMA, NO_BLUR = (13, 25), (0.1, 2.0), 0.01
STRONG_JITTER, JITTER_PROBABILITY, GREY_PROBABILITY, BLUR_PROBABILITY = (0.5, 1.5), 0.8, 0.2, 0.5

AugmentationParams = dict[str, np.ndarray]


class BoxDistribution(NamedTuple):
    """The boxes of CutMix. The defaults are UniMatch's."""

    area: Range = (0.02, 0.4)  # as a fraction of the image
    max_aspect: float = 1 / 0.3
    probability: float = 0.5  # that an image is mixed


IMAGE_BOXES = BoxDistribution()


def load_padded_images(tiles: Sequence[SampleTile], count: int, input_size: Size) -> np.ndarray:
    """Return `count` images of `input_size`, each with a tile at its top left and zero-padded."""
    images = np.zeros((count, *input_size, 3), np.uint8)
    for image, (sample, region) in zip(images, tiles, strict=False):
        pixels = sample.read_pixels(region)
        image[: pixels.shape[0], : pixels.shape[1]] = pixels
    return images


def load_sub_batch(tiles: Sequence[SampleTile], input_size: Size) -> SubBatch:
    """Return the images and labels of `tiles`, padded to `input_size`."""
    sources = [(sample.labels, region) for sample, region in tiles if sample.labels]
    labels = np.stack([source.read_padded(region, input_size) for source, region in sources])
    sub_batch = {"images": load_padded_images(tiles, len(tiles), input_size), "labels": labels}
    if tables := [source.get_label_sets() for source, _ in sources if source.get_label_sets]:
        sub_batch["label_sets"] = np.stack(tables)
    return sub_batch


def get_shard_slice(count: int, shard: Shard) -> slice:
    host_index, host_count = shard
    return slice(host_index * count // host_count, (host_index + 1) * count // host_count)


def build_region(corner: Sequence[int], input_size: Size) -> Region:
    return slice(corner[0], corner[0] + input_size[0]), slice(corner[1], corner[1] + input_size[1])


class TrainingBatches:
    """Batches from a labeled and a pseudo-labeled stream, each reshuffled every epoch."""

    def __init__(
        self,
        labeled: Sequence[Sample],
        pseudo_labeled: Sequence[Sample],
        settings: Settings,
        seed: int,
        student: StudentSettings | None = None,
        shard: Shard = (0, 1),
    ) -> None:
        self.settings, self.seed, self.student, self.shard = settings, seed, student, shard
        self.streams = labeled, pseudo_labeled

    def select_samples(self, step: int, stream: int) -> list[Sample]:
        """Return the samples for `step` from `stream`: 0 is labeled, 1 is pseudo-labeled."""
        samples = self.streams[stream]
        count = self.settings.get_sub_batch_sizes(self.student, step)[stream]
        positions = (divmod(n, len(samples)) for n in range(step * count, (step + 1) * count))
        return [
            samples[_get_permutation(len(samples), self.seed, stream, epoch)[index]]
            for epoch, index in positions
        ]

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, len(self.streams), step])
        samples = self.select_samples(step, 0)
        batch = {"labeled": self._build_sub_batch(samples, self.settings.mix_labeled, False, rng)}
        if (student := self.student) and (samples := self.select_samples(step, 1)):
            batch["unlabeled"] = self._build_sub_batch(samples, student.mix, student.strong, rng)
        return batch

    def _build_sub_batch(
        self, samples: list[Sample], mix: str, strong: bool, rng: np.random.Generator
    ) -> SubBatch:
        settings, input_size, count = self.settings, self.settings.trained_shape, len(samples)
        tiles, rows, columns = [], [], []
        for sample in samples:
            covered = np.minimum(sample.working_size, input_size)
            margins = np.subtract(sample.working_size, covered)
            corner = [int(rng.integers(margin + 1)) for margin in margins]
            tiles.append((sample, build_region(corner, input_size)))
            zoom, flip = rng.uniform(*settings.zoom), rng.random() < 0.5 * settings.flip
            rows.append(sample_window(input_size[0], covered[0], zoom, rng))
            sample_columns = sample_window(input_size[1], covered[1], zoom, rng)
            columns.append(sample_columns[::-1] if flip else sample_columns)
        params: SubBatch = {
            "rows": np.array(rows, np.float32),
            "columns": np.array(columns, np.float32),
        }
        if settings.rotation:
            params["angles"] = sample_angles(count, settings.rotation, rng)
        if strong:
            params |= sample_strong_view(count, input_size, rng)
        elif settings.jitter != (1, 1):
            params["jitter"] = rng.uniform(*settings.jitter, (count, 4)).astype(np.float32)
        params |= sample_mixing(mix, count, input_size, rng)
        # Every host draws all random numbers, and loads only its shard.
        shard_slice = get_shard_slice(count, self.shard)
        shard_params = {key: value[shard_slice] for key, value in params.items()}
        return load_sub_batch(tiles[shard_slice], input_size) | shard_params


@lru_cache(maxsize=8)
def _get_permutation(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class ValidationBatches:
    """Batches that cover every pixel once. The last batch is padded with ignored tiles."""

    def __init__(
        self,
        samples: Sequence[Sample],
        settings: Settings,
        device_count: int = 1,
        shard: Shard = (0, 1),
    ) -> None:
        self.input_size, self.shard = settings.input_size, shard
        self.tiles = [
            (sample, build_region((top, left), self.input_size))
            for sample in samples
            for top in range(0, sample.working_size[0], self.input_size[0])
            for left in range(0, sample.working_size[1], self.input_size[1])
        ]
        padded_tile_count = -(-len(self.tiles) // device_count) * device_count
        self.batch_size = min(settings.batch_size, padded_tile_count)

    def __len__(self) -> int:
        return -(-len(self.tiles) // self.batch_size)

    def __call__(self, step: int) -> Batch:
        indices = step * self.batch_size + np.arange(self.batch_size)
        indices = indices[get_shard_slice(self.batch_size, self.shard)]
        sub_batch = self.load_tiles(indices % len(self.tiles))
        labels = self.tiles[0][0].labels
        assert labels
        sub_batch["labels"][indices >= len(self.tiles)] = labels.IGNORE_VALUE
        sub_batch.pop("label_sets", None)  # only the pixels of one known class are scored
        return {"validation": sub_batch}

    def load_tiles(self, indices: np.ndarray) -> SubBatch:
        return load_sub_batch([self.tiles[index] for index in indices], self.input_size)


def sample_window(length: int, covered: int, zoom: float, rng: np.random.Generator) -> np.ndarray:
    """Return the source coordinates of `length` output pixels, at a random offset and `zoom`."""
    start = round(rng.random() * (covered - length / zoom))  # an integer, so zoom 1 does not blur
    return start + (np.arange(length) + 0.5) / zoom - 0.5


def sample_angles(count: int, max_degrees: float, rng: np.random.Generator) -> np.ndarray:
    return np.radians(rng.uniform(-max_degrees, max_degrees, count)).astype(np.float32)


def sample_strong_view(
    count: int, input_size: Size, rng: np.random.Generator
) -> AugmentationParams:
    """Return random parameters for UniMatch's strong color jitter, grayscale and blur."""
    jitter = rng.uniform(*STRONG_JITTER, (count, 4))
    jitter[rng.random(count) >= JITTER_PROBABILITY] = 1
    jitter[rng.random(count) < GREY_PROBABILITY, 0] = 0
    blur = rng.uniform(*BLUR_SIGMA, count) * _compute_sigma_scale(input_size)
    blur[rng.random(count) >= BLUR_PROBABILITY] = NO_BLUR
    return {"jitter": jitter.astype(np.float32), "blur": blur.astype(np.float32)}


def sample_mixing(
    kind: str,
    count: int,
    input_size: Size,
    rng: np.random.Generator,
    distribution: BoxDistribution = IMAGE_BOXES,
) -> AugmentationParams:
    """Return random parameters for the mixing `kind`: "cow", "cut" or "none"."""
    if kind == "cow":
        sigmas = rng.uniform(*COW_SIGMA, count) * _compute_sigma_scale(input_size)
        noise = rng.integers(256, size=(count, *input_size), dtype=np.uint8)
        return {"noise": noise, "sigmas": sigmas.astype(np.float32)}
    if kind == "cut":
        area = rng.uniform(*distribution.area, (count, 1))
        area *= rng.random((count, 1)) < distribution.probability
        aspect = distribution.max_aspect ** rng.uniform(-1, 1, (count, 1))
        sides = np.minimum(np.sqrt(area * aspect ** np.array([1, -1])), 1)
        corners = rng.random((count, 2)) * (1 - sides)
        boxes = np.hstack([corners, corners + sides]) * (*input_size, *input_size)
        return {"boxes": boxes.round().astype(np.int32)}
    return {}


def _compute_sigma_scale(input_size: Size) -> float:
    return float(np.sqrt(input_size[0] * input_size[1])) / REFERENCE_SIDE


def tile_samples(samples: Sequence[Sample], input_size: Size) -> list[SampleTile]:
    """Return the same tiles as prediction uses, so that both share cached features."""
    return [
        (sample, (row_span.source, column_span.source))
        for sample in samples
        for row_span, column_span in compute_tiles(sample.working_size, input_size)
    ]
