"""Decoded samples, their ground truth, and the predictions for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image

from omni_tf.config import Size
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.cache import (
    ArrayImage,
    ArrayMask,
    CacheEntry,
    InMemoryImage,
    MaskCacheEntry,
)
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.label_sets import ClassSet
from omni_tf.datasets.weak_labels import BOXES, DENSE_KINDS, MASK, WeakLabels
from omni_tf.runtime.files import compute_fingerprint

Region = tuple[slice, slice]
FULL_REGION = (slice(None), slice(None))
X, Y, WEIGHT, THRESHOLD = range(4)  # the columns of joints in a batch


@dataclass(frozen=True, slots=True)
class Labels(ABC):
    """The training targets of an image at the working resolution: true or predicted."""

    read: Callable[[Region], np.ndarray]
    # Returns the table of `LabelSets`, if the labels are its codes and not only class indices.
    get_label_sets: Callable[[], np.ndarray] | None = None
    IGNORE_VALUE: ClassVar[int]  # labels with this value do not contribute to the loss

    def __call__(self, region: Region = FULL_REGION) -> np.ndarray:
        return self.read(region)

    @abstractmethod
    def read_padded(self, region: Region, input_size: Size) -> np.ndarray:
        """Return the labels of `region`, padded at the bottom and right to `input_size`."""


class PixelLabels(Labels):
    IGNORE_VALUE = VOID

    def read_padded(self, region: Region, input_size: Size) -> np.ndarray:
        labels = self(region)
        padded = np.full((*input_size, *labels.shape[2:]), VOID, np.uint8)
        padded[: labels.shape[0], : labels.shape[1]] = labels
        return padded


class PointLabels(Labels):
    IGNORE_VALUE = 0

    def read_padded(self, region: Region, input_size: Size) -> np.ndarray:
        return self(FULL_REGION)  # pose samples are never cropped


class GroundTruth(ABC):
    """What is known about an image. A pixel that may have several classes reads as void."""

    __slots__ = ()
    kind = MASK

    @property
    def is_dense(self) -> bool:
        return self.kind in DENSE_KINDS

    @abstractmethod
    def __call__(self, region: Region = FULL_REGION) -> np.ndarray:
        """Return the labels at the working resolution."""

    @property
    @abstractmethod
    def labels(self) -> Labels: ...

    @property
    @abstractmethod
    def digests(self) -> list[str]:
        """Return the digests of the content and of its class mapping."""

    @abstractmethod
    def read_full_size(self) -> np.ndarray: ...

    @abstractmethod
    def count_labels(self) -> np.ndarray:
        """Count the pixels or joints of each of 256 indices, at the original size."""

    def find_classes(self) -> np.ndarray:
        """Return whether each index below VOID is known to occur."""
        return self.count_labels()[:VOID] > 0

    def resolve_sets(self, ground_truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the labels against which `predicted` is scored, given `read_full_size()`."""
        return ground_truth


@dataclass(frozen=True, slots=True)
class Mask(GroundTruth):
    """A decoded mask as class indices."""

    cache_entry: MaskCacheEntry
    table: np.ndarray  # the class index of each code in `cache_entry.codes`
    class_sets: tuple[ClassSet, ...] = ()  # of those codes, if one stands for several classes

    def __call__(self, region: Region = FULL_REGION) -> np.ndarray:
        return self.table.take(self.cache_entry.read_array()[region])

    @property
    def labels(self) -> Labels:
        return PixelLabels(self)

    @property
    def digests(self) -> list[str]:
        mapping = list(self.class_sets) or self.table.tolist()
        return [self.cache_entry.digest, compute_fingerprint(mapping)]

    def read_full_size(self) -> np.ndarray:
        return self.table[self.cache_entry.read_full_size()]

    def count_labels(self) -> np.ndarray:
        pixels = [code.pixel_count for code in self.cache_entry.codes]
        return np.bincount(self.table, pixels, minlength=256).astype(np.int64)


@dataclass(frozen=True, slots=True)
class Joints(GroundTruth):
    points: np.ndarray  # x and y by joint, in the file's pixels; NaN where not annotated
    pck_threshold: float  # the distance up to which a prediction is correct
    size: Size
    working_size: Size

    def __call__(self, region: Region = FULL_REGION) -> np.ndarray:
        """Poses are never cropped, so `region` has no effect."""
        points = rescale_points(self.points, self.size, self.working_size)
        scale = np.mean(np.divide(self.working_size, self.size))
        thresholds = np.full(len(points), self.pck_threshold * scale)
        columns = np.nan_to_num(points), np.isfinite(points[:, X]), thresholds
        return np.column_stack(columns).astype(np.float32)

    @property
    def labels(self) -> Labels:
        return PointLabels(self)

    @property
    def digests(self) -> list[str]:
        return [compute_fingerprint(self.points.tolist()), ""]

    def read_full_size(self) -> np.ndarray:
        return self.points

    def count_labels(self) -> np.ndarray:
        return np.bincount(np.flatnonzero(np.isfinite(self.points[:, X])), minlength=256)


def rescale_points(points: np.ndarray, size: Size, target_size: Size) -> np.ndarray:
    """Rescale the x and y columns of `points` from `size` to `target_size`."""
    scaled = np.array(points, np.float64)
    scaled[:, :2] = (scaled[:, :2] + 0.5) * np.divide(target_size, size)[::-1] - 0.5
    return scaled


@dataclass(frozen=True, slots=True)
class Sample:
    """An image at the working resolution, with its ground truth if it has any."""

    example: Example
    cache_entry: CacheEntry
    ground_truth: GroundTruth | None = None
    labels: Labels | None = None  # what training and validation read
    nodata_mask: np.ndarray | None = None  # the pixels that `predict` and `load` make void

    @classmethod
    def from_example(cls, example: Example, resolution: Resolution) -> "Sample":
        """Decode the image of `example` into memory, bypassing the cache."""
        return cls(example, InMemoryImage.from_file(example.image, resolution))

    @classmethod
    def from_arrays(
        cls,
        name: str,
        image: np.ndarray,
        mask: np.ndarray | None = None,
        resolution: Resolution | None = None,
    ) -> "Sample":
        """Return a sample that is held in memory and uses neither files nor the cache.

        `image` is uint8 in the shape (H, W), (H, W, 1) or (H, W, 3). `mask` holds class indices
        in the shape (H, W), with 255 for void. Both are copied, and resized as files are.
        """
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)):
            raise ValueError(
                "image must be uint8 in the shape (H, W), (H, W, 1) or (H, W, 3); got "
                f"{image.dtype} in {image.shape}."
            )
        path, resolution = Path(name), resolution or Resolution(None)
        pixels = np.array(image[..., 0] if image.shape[2:] == (1,) else image)
        entry = ArrayImage(path, resolution, pixels)
        if mask is None:
            return cls(Example(name, path), entry)
        if mask.shape != entry.size:
            raise ValueError(f"mask must have the shape {entry.size}; got {mask.shape}.")
        mask_entry = ArrayMask(path, resolution, mask)
        table = np.array([code.value for code in mask_entry.codes], np.uint8)
        ground_truth = Mask(mask_entry, table)
        return cls(Example(name, path), entry, ground_truth, ground_truth.labels)

    def with_resolution(self, resolution: Resolution) -> "Sample":
        """Return the sample with its pixels at `resolution`, cached or in memory."""
        if self.cache_entry.resolution == resolution and self.cache_entry.is_stored:
            return self
        return Sample(self.example, self.cache_entry.decode_at(resolution), self.ground_truth)

    def render_preview(self, size: Size | None = None) -> Image.Image:
        """Return the image for display, scaled to fit `size`."""
        resolution = Resolution(size, levels=self.cache_entry.resolution.levels)
        return Image.fromarray(self.with_resolution(resolution).read_pixels())

    def read_pixels(self, region: Region = FULL_REGION) -> np.ndarray:
        return self.cache_entry.read_array()[region]

    def drop_ground_truth(self) -> "Sample":
        """Return the sample as an unlabeled one, which keeps only its tags."""
        example = Example(
            self.name,
            self.example.image,
            source_classes=self.example.source_classes,
            weak_labels=WeakLabels(tags=self.example.weak_labels.tags),
        )
        return Sample(example, self.cache_entry)

    @property
    def has_sparse_labels(self) -> bool:
        return bool(self.ground_truth and not self.ground_truth.is_dense)

    @property
    def name(self) -> str:
        return self.example.name

    @property
    def size(self) -> Size:
        """Return the original size."""
        return self.cache_entry.size

    @property
    def working_size(self) -> Size:
        """Return the size at the working resolution."""
        return self.cache_entry.shape[0], self.cache_entry.shape[1]

    @property
    def digest(self) -> str:
        """Return the digest of the image's content."""
        return self.cache_entry.digest


def select_scored_samples(samples: Iterable[Sample]) -> list[Sample]:
    """Return the samples with ground truth. Boxes alone are scored only if there is no other."""
    labeled = [(sample, sample.ground_truth.kind) for sample in samples if sample.ground_truth]
    return [s for s, kind in labeled if kind != BOXES] or [sample for sample, _ in labeled]


def are_labels_sparse(samples: Sequence[Sample]) -> bool:
    """Return whether a score on `samples` is of scribbles, clicks or boxes, and not of masks."""
    return bool(samples) and all(sample.has_sparse_labels for sample in samples)


class Prediction(NamedTuple):
    """A model's output for one sample, at the original size."""

    sample: Sample
    labels: np.ndarray  # class indices, or x, y and confidence by joint
    ground_truth: np.ndarray | None = None
    soft_intersection: float = 0.0  # the probability of the true class, summed over the pixels
    confidence: np.ndarray | None = None  # of each pixel's label, in 255ths
    label_ids: np.ndarray | None = (
        None  # of a saved Cityscapes mask, which distinguish the void labels
    )


class PseudoLabel(NamedTuple):
    sample: Sample
    values: np.ndarray  # channels at the working resolution, or joints at the original size
    confidence: float  # these three are means, so that they are comparable across image sizes
    aleatoric: float
    epistemic: float

    @property
    def scores(self) -> dict[str, float]:
        return dict(zip(self._fields[2:], self[2:], strict=True))
