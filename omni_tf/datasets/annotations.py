"""The ground truth of an image that is known only in part: scribbles, clicks, boxes or tags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from omni_tf.config import Size
from omni_tf.datasets import weak_labels
from omni_tf.datasets.box_seeds import expand_window, select_seeds
from omni_tf.datasets.classes import VOID, ClassTable
from omni_tf.datasets.decoding.cache import CacheEntry
from omni_tf.datasets.label_sets import ClassSet, LabelSets, join_sets, list_members
from omni_tf.datasets.samples import FULL_REGION, GroundTruth, Labels, Mask, PixelLabels, Region
from omni_tf.datasets.weak_labels import MIN_VOID_FRACTION, Box, WeakLabels
from omni_tf.runtime.files import compute_fingerprint

MIN_STROKE_WIDTH = 3  # the loss of a head reads every third row and column
CACHED_RENDERINGS = 2048  # about 0.5 GB at the default working resolution


class Rendering(NamedTuple):
    codes: np.ndarray
    table: np.ndarray  # of `LabelSets`


@dataclass(frozen=True, eq=False)
class Annotation(GroundTruth):
    """An image's mask, if it has one, combined with its weak labels.

    `class_sets` has the set of `classes` for each class name of the image's source.
    """

    image: CacheEntry
    mask: Mask | None
    weak: WeakLabels
    classes: ClassTable
    class_sets: Mapping[str, ClassSet]
    background_set: ClassSet  # what lies outside of all boxes, and needs no tag

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        if not self.mask:
            return weak_labels.CLICKS if self.weak.clicks else weak_labels.TAGS
        is_mostly_void = compute_void_fraction(self.mask) >= MIN_VOID_FRACTION
        kind = self.weak.kind or (weak_labels.SCRIBBLES if is_mostly_void else weak_labels.MASK)
        is_partial = kind == weak_labels.MASK and self.mask.class_sets
        return weak_labels.PARTIAL_MASK if is_partial else kind

    @property
    def _box_set(self) -> ClassSet:
        return join_sets(self.class_sets[box.name] for box in self.weak.boxes)

    @property
    def tag_set(self) -> ClassSet:
        """Return the classes that the tags allow."""
        tagged = (self.class_sets[tag.name] for tag in self.weak.tags)
        return join_sets(tagged) | self.background_set if self.weak.tags else -1

    def __call__(self, region: Region = FULL_REGION) -> np.ndarray:
        return self._drop_sets(_render_for_training(self).codes[region])

    @property
    def labels(self) -> Labels:
        return PixelLabels(
            lambda region: _render_for_training(self).codes[region],
            lambda: _render_for_training(self).table,
        )

    @property
    def digests(self) -> list[str]:
        file_digest, mapping_digest = self.mask.digests if self.mask else ("", "")
        clicks, boxes, tags, _ = self.weak
        if not self.weak.is_empty:
            rows = (
                sorted(click[:3] for click in clicks),
                sorted(boxes),
                sorted(t.name for t in tags),
            )
            file_digest = compute_fingerprint(file_digest, rows)
        return [file_digest, mapping_digest]

    def read_full_size(self) -> np.ndarray:
        return self._drop_sets(self.render_codes(self.image.size).codes)

    def count_labels(self) -> np.ndarray:
        return self._label_counts

    @cached_property
    def _label_counts(self) -> np.ndarray:
        if self.mask and self.weak.is_empty:
            return self.mask.count_labels()
        return np.bincount(self.read_full_size().ravel(), minlength=256)

    def find_classes(self) -> np.ndarray:
        is_present = super().find_classes()
        is_present[list_members(self._box_set)] = True
        return is_present

    def _drop_sets(self, codes: np.ndarray) -> np.ndarray:
        return np.where(codes < len(self.classes), codes, np.uint8(VOID))

    def resolve_sets(self, ground_truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Score a set as its background or first class, unless another member is predicted.

        Boxes without any outline are scored as filled, or predicting nothing would be perfect.
        """
        sets = LabelSets(len(self.classes))
        codes, table = self._render_exact_labels(self.image.size, sets), sets.build_table()
        scored_classes = np.where(table.any(1), table.argmax(1), VOID).astype(np.uint8)
        scored_classes[table[:, self.classes.background]] = self.classes.background
        scored = scored_classes[codes]
        is_allowed = table[codes, np.minimum(predicted, len(self.classes) - 1)]
        scored[is_allowed & (predicted != scored) & (predicted != VOID)] = VOID
        if self.kind == weak_labels.BOXES:
            for box, window in self._iter_boxes(self.image.size):
                scored[window][codes[window] == VOID] = list_members(self.class_sets[box.name])[0]
        return scored

    def render_codes(self, size: Size, is_for_training: bool = False) -> Rendering:
        """Return the codes at `size`. For training, strokes are widened and boxes get seeds."""
        sets = LabelSets(len(self.classes))
        codes = self._render_exact_labels(size, sets)
        if is_for_training and self.kind in (weak_labels.SCRIBBLES, weak_labels.CLICKS):
            widen_strokes(codes)
        if self.weak.boxes:
            self._fill_boxes(codes, sets, is_for_training)
        if self.weak.tags and not self.is_dense:  # the void of a mask may be no class at all
            sets.update_codes(codes, ..., lambda class_set: class_set & self.tag_set)
        return Rendering(codes, sets.build_table())

    def _render_exact_labels(self, size: Size, sets: LabelSets) -> np.ndarray:
        """Return the codes of the mask and the clicks. No stroke is lost at a smaller `size`."""
        codes, scales = np.full(size, VOID, np.uint8), np.divide(size, self.image.size)

        def paint_pixels(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
            y, x = (
                ((p + 0.5) * s).astype(int) for p, s in zip((rows, columns), scales, strict=True)
            )
            codes[y, x] = np.where(codes[y, x] == VOID, values, codes[y, x])

        if mask := self.mask:
            entry = mask.cache_entry
            table = np.array([*map(sets.encode_set, mask.class_sets)] or mask.table, np.uint8)
            codes = table[entry.read_array() if size == entry.shape else entry.read_full_size()]
            if self.kind == weak_labels.SCRIBBLES and size != entry.size:
                original = table[entry.read_full_size()]
                rows, columns = np.nonzero(original != VOID)
                paint_pixels(rows, columns, original[rows, columns])
        if self.weak.clicks:
            clicks = [
                (c.y, c.x, sets.encode_set(self.class_sets[c.name])) for c in self.weak.clicks
            ]
            paint_pixels(*np.array(clicks).T)
        return codes

    def _iter_boxes(self, size: Size) -> Iterator[tuple[Box, Region]]:
        """Yield each box with its pixels at `size`, from the largest box to the smallest."""
        y_scale, x_scale = np.divide(size, self.image.size).tolist()

        def build_span(start: float, stop: float, scale: float, side: int) -> slice:
            first = min(max(round(start * scale), 0), side - 1)
            return slice(first, min(max(round(stop * scale), first + 1), side))

        for box in sorted(self.weak.boxes, key=lambda box: -box.area):
            rows = build_span(box.top, box.bottom, y_scale, size[0])
            yield box, (rows, build_span(box.left, box.right, x_scale, size[1]))

    def _fill_boxes(self, codes: np.ndarray, sets: LabelSets, has_seeds: bool) -> None:
        """Allow, on the void pixels of each box, its class and all that may lie behind it."""
        boxes = list(self._iter_boxes((codes.shape[0], codes.shape[1])))
        owners = np.full(codes.shape, -1, np.int32)  # the smallest box around each void pixel
        is_open = codes == VOID
        for index, (box, window) in enumerate(boxes):
            added = self.class_sets[box.name] | self.background_set
            is_covered = owners[window] >= 0
            sets.update_codes(codes[window], is_covered, added.__or__)
            codes[window][is_open[window] & ~is_covered] = sets.encode_set(added)
            owners[window][is_open[window]] = index
        if not has_seeds:
            return
        table, unseeded, pixels = sets.build_table(), codes.copy(), self.image.read_array()
        for index, (box, window) in enumerate(boxes):
            class_set, band = self.class_sets[box.name], expand_window(window)
            allows_class = table[:, list_members(class_set)].any(1) | ~table.any(1)
            is_inside, is_outside = owners[band] == index, ~allows_class[unseeded[band]]
            is_seed = select_seeds(pixels[band], is_inside, is_outside)
            codes[band][is_seed] = sets.encode_set(class_set)

    def iter_contradictions(self) -> Iterator[str]:
        """Yield a message for each click or tag that the image or its other labels rule out."""
        (height, width), name = self.image.size, self.image.source.name
        sets = LabelSets(len(self.classes))
        mask_only = replace(self, weak=WeakLabels())
        codes = mask_only._render_exact_labels(self.image.size, sets) if self.weak.clicks else None
        for x, y, class_name, location in self.weak.clicks:
            class_set = self.class_sets[class_name] or -1
            if not (0 <= x < width and 0 <= y < height):
                yield (
                    f"{location}: x={x}, y={y} is outside {name}, in which x runs from 0 to "
                    f"{width - 1} and y from 0 to {height - 1}."
                )
            elif codes is not None and not sets.get_set(codes[y, x]) & class_set:
                yield f"{location}: the mask of {name} has no {class_name} at x={x}, y={y}."
            elif not class_set & self.tag_set:
                yield f"{location} marks {class_name} in {name}, whose tags do not have it."
        if not (self.weak.tags and self.mask):
            return
        is_present = mask_only.find_classes()
        present_set = join_sets(1 << int(index) for index in np.flatnonzero(is_present))
        present_set |= self._box_set
        for index in list_members(present_set & ~self.tag_set):
            location, class_name = self.weak.tags[0].location, self.classes.names[index]
            yield f"{location}: {name} has labels of {class_name}, but no tag for it."
        present_set |= self.background_set | join_sets(self.mask.class_sets)
        for class_name, location in self.weak.tags if self.is_dense else ():
            if not self.class_sets[class_name] & present_set:
                yield f"{location} tags {class_name}, which the mask of {name} does not have."


@lru_cache(CACHED_RENDERINGS)
def _render_for_training(annotation: Annotation) -> Rendering:
    height, width, _ = annotation.image.shape
    return annotation.render_codes((height, width), is_for_training=True)


def compute_void_fraction(mask: Mask) -> float:
    """Return the fraction of void among the pixels that have data."""
    codes = mask.cache_entry.codes
    has_label = np.array(mask.class_sets or mask.table != VOID, bool)
    counts = np.array([code.pixel_count for code in codes])
    void_count = counts[~has_label & [not code.is_nodata for code in codes]].sum()
    return float(void_count / max(void_count + counts[has_label].sum(), 1))


def widen_strokes(codes: np.ndarray) -> None:
    """Grow the labels that are narrower than MIN_STROKE_WIDTH into the void, in place."""
    from scipy import ndimage

    is_labeled = codes != VOID
    is_wide = ndimage.binary_opening(is_labeled, np.ones((MIN_STROKE_WIDTH,) * 2))
    widened = ndimage.minimum_filter(np.where(is_wide, np.uint8(VOID), codes), MIN_STROKE_WIDTH)
    codes[~is_labeled] = widened[~is_labeled]
