"""Decode examples to samples, and collect the problems in their labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, singledispatch
from pathlib import Path

import numpy as np

from omni_tf.datasets.annotations import Annotation
from omni_tf.datasets.class_mapping import map_classes
from omni_tf.datasets.classes import VOID, ClassTable
from omni_tf.datasets.dataset import NON_IMAGE_SUFFIXES, Example
from omni_tf.datasets.decoding.cache import CacheEntry, MaskCacheEntry, cache_images, cache_masks
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.label_sets import ClassSet
from omni_tf.datasets.mask_encoding import CLASS_INDICES, infer_encoding
from omni_tf.datasets.samples import GroundTruth, Mask, Sample
from omni_tf.datasets.weak_labels import MASK
from omni_tf.runtime.messages import format_truncated_list


@dataclass
class DecodedExamples:
    samples: dict[str, Sample] = field(default_factory=dict)  # by name
    masks: dict[str, Mask] = field(default_factory=dict)  # by name, as they were read
    problems: list[str] = field(default_factory=list)  # of labeled examples
    skipped: list[str] = field(default_factory=list)  # unreadable images without masks
    encodings: dict[ClassTable, str] = field(default_factory=dict)  # of each class list's masks
    encoding_descriptions: list[str] = field(default_factory=list)  # those encodings, as sentences

    def get_samples(self, examples: Sequence[Example]) -> list[Sample]:
        return [self.samples[example.name] for example in examples if example.name in self.samples]


def decode_examples(
    examples: Sequence[Example],
    classes: ClassTable,
    resolution: Resolution,
    allow_streaming: bool = False,
) -> DecodedExamples:
    """Decode `examples` through the cache. Pass all masks, which determine the encoding."""
    images = cache_images([example.image for example in examples], resolution, allow_streaming)
    decoded = DecodedExamples()
    readable = {e.name: entry for e, entry in zip(examples, images, strict=True) if not entry.error}
    labeled = [example for example in examples if example.mask]
    ground_truths = read_ground_truths(classes, labeled, readable, resolution, decoded)
    for example, image in zip(examples, images, strict=True):
        if image.error and example.mask:
            decoded.problems.append(f"{image.source} cannot be read: {image.error}.")
        elif image.error:
            decoded.skipped.append(f"{image.source}: {image.error}")
        elif ground_truth := ground_truths.get(example.name):
            decoded.samples[example.name] = Sample(
                example, image, ground_truth, ground_truth.labels
            )
        elif not example.mask:
            decoded.samples[example.name] = Sample(example, image)
    return decoded


@singledispatch
def read_ground_truths(
    classes: ClassTable,
    examples: Sequence[Example],
    images: Mapping[str, CacheEntry],
    resolution: Resolution,
    decoded: DecodedExamples,
) -> dict[str, GroundTruth]:
    """Return the valid ground truths by name, and add the problems of the others to `decoded`.

    This reads masks; a subclass of ClassTable may register another reader.
    """
    masks = _load_masks([e for e in examples if e.mask_image], classes, resolution, decoded)
    ground_truths: dict[str, GroundTruth] = {}
    for example in (example for example in examples if example.name in images):
        image, mask = images[example.name], masks.get(example.mask_image)
        if mask:
            problems = check_mask_pair(image, mask.cache_entry, example.annotation_path)
            decoded.problems += problems
            if problems:
                continue
            decoded.masks[example.name] = mask
        elif example.mask_image:
            continue
        annotation = build_annotation(example, image, mask, classes)
        problems = list(annotation.iter_contradictions())
        decoded.problems += problems
        is_plain = (example.source_classes or classes).is_exhaustive or (
            annotation.kind == MASK and not example.weak_labels.boxes
        )
        if not problems:
            ground_truths[example.name] = mask if mask and is_plain else annotation
    _require_foreground(ground_truths, classes, decoded)
    return ground_truths


def build_annotation(
    example: Example, image: CacheEntry, mask: Mask | None, classes: ClassTable
) -> Annotation:
    class_sets, background_set = _map_source_classes(example.source_classes or classes, classes)
    return Annotation(image, mask, example.weak_labels, classes, class_sets, background_set)


@lru_cache(maxsize=16)
def _map_source_classes(
    source: ClassTable, classes: ClassTable
) -> tuple[dict[str, ClassSet], ClassSet]:
    """Return the set of each of the source's classes by name, and the set of its background."""
    class_sets = [class_set or 0 for class_set in map_classes(source, classes)]
    background_set = class_sets[source.background] if source.has_background else 0
    return dict(zip(source.names, class_sets, strict=True)), background_set


def _require_foreground(
    ground_truths: Mapping[str, GroundTruth], classes: ClassTable, decoded: DecodedExamples
) -> None:
    present = (np.flatnonzero(item.find_classes()) for item in ground_truths.values())
    has_foreground = any((indices != classes.background).any() for indices in present)
    if decoded.masks and not decoded.problems and not has_foreground:
        hint = f"Masks of 0 and 255 need exactly two classes in {classes.origin}."
        if CLASS_INDICES in decoded.encodings.values():
            hint = "Mask arrays hold class indices, so convert masks of 0 and 255 with `mask > 0`."
        first_path = next(iter(decoded.masks.values())).cache_entry.source
        decoded.problems.append(
            f"All {len(decoded.masks):,} masks, such as {first_path}, contain only "
            f"{classes.names[classes.background]} and void ({VOID}). {hint}"
        )


def _load_masks(
    examples: Sequence[Example],
    classes: ClassTable,
    resolution: Resolution,
    decoded: DecodedExamples,
) -> dict[Path | None, Mask]:
    """Return the readable masks by path. The encoding is inferred once for each class list."""
    groups: dict[ClassTable, list[Path]] = defaultdict(list)
    for example in examples:
        groups[example.source_classes or classes] += filter(None, [example.mask])
    rasterized = {
        e.mask
        for e in examples
        if e.annotation_path and e.annotation_path.suffix.lower() in NON_IMAGE_SUFFIXES
    }
    masks: dict[Path | None, Mask] = {}
    for source_classes, paths in groups.items():
        entries = cache_masks(paths, resolution)
        decoded.problems += [f"{e.source} cannot be read: {e.error}." for e in entries if e.error]
        codes = {entry.source: entry.codes for entry in entries if not entry.error}
        encoding, problems = infer_encoding(codes, source_classes, paths[0] in rasterized)
        decoded.encodings[source_classes] = encoding.name
        decoded.problems += problems
        if paths[0] in rasterized:
            decoded.encoding_descriptions.append("drawn from the shapes")
        elif codes and not problems:
            decoded.encoding_descriptions.append(encoding.describe_mapping(codes, source_classes))
        sets_by_index = dict(enumerate(map_classes(source_classes, classes))) | {VOID: 0}
        unknown_names = set()
        for entry in (entry for entry in entries if not entry.error):
            source_indices = [encoding.get_class(code) for code in entry.codes]
            source_indices = [None] if problems and entry.codes[0].is_lossy else source_indices
            class_sets = [None if n is None else sets_by_index[n] for n in source_indices]
            unknown_names |= {
                source_classes.names[n]
                for n in source_indices
                if n is not None and sets_by_index[n] is None
            }
            if None not in class_sets:
                masks[entry.source] = _build_mask(entry, [item or 0 for item in class_sets])
        if unknown_names:
            decoded.problems.append(
                f"The masks of {source_classes.origin} have the class "
                f"{format_truncated_list(sorted(unknown_names))}, which {classes.origin} lacks. "
                "Classes are matched by name: rename it, or add it there."
            )
    return masks


def _build_mask(entry: MaskCacheEntry, class_sets: Sequence[ClassSet]) -> Mask:
    table = [item.bit_length() - 1 if item.bit_count() == 1 else VOID for item in class_sets]
    has_sets = any(item.bit_count() > 1 for item in class_sets)
    return Mask(entry, np.array(table, np.uint8), tuple(class_sets) if has_sets else ())


def check_mask_pair(
    image: CacheEntry, mask: MaskCacheEntry, annotation_path: Path | None = None
) -> list[str]:
    """Return the problems of a mask that is unreadable or differs from its image in size."""
    if mask.error:
        return [f"{mask.source} cannot be read: {mask.error}."]
    if image.size == mask.size:
        return []
    image_size, mask_size = ("{}x{}".format(*entry.size) for entry in (image, mask))
    hint = f"Export the {'labels' if annotation_path else 'mask'} at that size."
    if image.size == mask.size[::-1]:
        hint = (
            "The labeling tool has probably ignored the photo's EXIF rotation. Save the photos "
            "upright and without that tag, and check the labels on them."
        )
    source = f"The mask from {annotation_path}" if annotation_path else mask.source
    return [
        f"{source} is {mask_size} (height x width), but its image {image.source.name} is "
        f"{image_size} when upright. {hint}"
    ]
