"""Read data in no known layout, by detecting the masks and pairing them with images by name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from omni_tf.datasets.dataset import Dataset, list_image_files, list_visible_files, split_suffix
from omni_tf.datasets.decoding.images import DECODING_ERRORS, Resolution
from omni_tf.datasets.decoding.masks import BRIGHT_THRESHOLD, DARK_THRESHOLD, read_mask
from omni_tf.datasets.readers.layouts import OUTPUT_MARKERS
from omni_tf.datasets.readers.matching import (
    IMAGE_WORDS,
    Match,
    extract_words,
    get_directory,
    get_stem,
    match_masks,
)
from omni_tf.datasets.readers.paired_dataset import build_paired_dataset, report_unused
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.parallel import map_in_threads

MASK_WORDS = re.compile(r"masks?|labels?|gts?|seg(mentations?)?|ann(ot(ations?)?)?|(ground)?truth")
SAMPLED_FILE_COUNT, MIN_PHOTO_LEVELS = 3, 9


def read_pairs(root: Path, input_directory: Path) -> Dataset | None:
    """Return the dataset paired by name, or None if no detected mask matches an image.

    `input_directory` is the `--data` directory, which is `root` or one of its ancestors.
    """
    output_directories = [
        get_directory(n) for n in list_visible_files(root) if n.rpartition("/")[2] in OUTPUT_MARKERS
    ]
    skipped = (*(f"{directory}/" for directory in output_directories if directory), "unlabeled/")
    names = [name for name in list_image_files(root) if not name.startswith(skipped)]
    masks = _detect_masks(root, names)
    images = sorted({*names} - {*masks})
    all_groups = list(match_masks(images, masks))
    named_masks = [name for name in masks if _has_keyword(name, MASK_WORDS)]
    unmatched_count = _count_unmatched(all_groups, {*named_masks})
    if unmatched_count and len(named_masks) < len(masks):
        # Dark micrographs can be misclassified as masks, so retry with them as images.
        others = sorted({*names} - {*named_masks})
        retried_groups = list(match_masks(others, named_masks))
        if 2 * _count_unmatched(retried_groups, {*named_masks}) < unmatched_count:
            images, all_groups = others, retried_groups
    # Icons and charts look like masks too, and have no images.
    match_groups = [group for group in all_groups if any(match.images for match in group)]
    if not match_groups:
        return None
    dataset = build_paired_dataset(root, "paired by name", images, match_groups, input_directory)
    unmatched_masks = [group[0].mask for group in all_groups if not any(m.images for m in group)]
    report_unused(dataset, unmatched_masks, "look like masks, but have no images")
    return dataset


def _count_unmatched(match_groups: Sequence[Sequence[Match]], masks: set[str]) -> int:
    """Return how many of `masks` do not match a distinct image."""
    mask_matches = [match for group in match_groups for match in group if match.mask in masks]
    matched_images = {
        (get_directory(m.mask).rpartition("/")[2], m.images[0]) for m in mask_matches if m.images
    }
    return len(mask_matches) - len(matched_images)


def read_patterns(root: Path, patterns: Sequence[Sequence[str]]) -> Dataset:
    """Pair the files of --images with those of --masks. A file that matches both is a mask."""
    images, masks = (
        _find_matching_images(root, group, flag)
        for group, flag in zip(patterns, ("--images", "--masks"), strict=True)
    )
    images = sorted({*images} - {*masks})
    if not images:
        raise UserError("--masks matches every file of --images. Use a narrower pattern.")
    all_groups = list(match_masks(images, masks))
    dataset = build_paired_dataset(
        root, "--images and --masks", images, all_groups, root, is_explicit=True
    )
    dataset.patterns = [list(group) for group in patterns]
    return dataset


def _find_matching_images(root: Path, patterns: Sequence[str], flag: str) -> list[str]:
    image_files, names = list_image_files(root), set()
    for pattern in patterns:
        matched_paths = {
            path.relative_to(root).as_posix() for path in _expand_pattern(root, pattern)
        }
        matched_images = (
            [
                n
                for n in image_files
                if n in matched_paths or any(f.as_posix() in matched_paths for f in Path(n).parents)
            ]
            if matched_paths - {*image_files}
            else matched_paths
        )
        if not matched_images:
            raise UserError(f"{flag} {pattern} matches no image in {root}.")
        names |= {*matched_images}
    return sorted(names)


def _expand_pattern(root: Path, pattern: str) -> Iterable[Path]:
    return [root / pattern] if (root / pattern).exists() else root.glob(pattern)


def resolve_patterns(
    directory: Path | None, patterns: Sequence[Sequence[str | Path]]
) -> tuple[Path, list[list[str]]]:
    """Return `directory` or the patterns' common ancestor, and the patterns relative to it."""

    def to_absolute_path(pattern: str | Path) -> Path:
        is_inside = (
            directory
            and not Path(pattern).is_absolute()
            and any(_expand_pattern(directory, str(pattern)))
        )
        path = Path(directory or "", pattern) if is_inside else Path(pattern)
        literal_count = next(
            (n for n, part in enumerate(path.parts) if re.search(r"[*?\[]", part)), len(path.parts)
        )
        # The last component is not resolved, so that a symlink stays inside the data directory.
        literal_count = min(literal_count, len(path.parts) - 1)
        return Path(*path.parts[:literal_count]).resolve().joinpath(*path.parts[literal_count:])

    paths = [[to_absolute_path(pattern) for pattern in group] for group in patterns]
    root = directory or Path(os.path.commonpath([path for group in paths for path in group]))
    while not root.is_dir():
        root = root.parent
    for pattern in chain.from_iterable(patterns):
        if not to_absolute_path(pattern).is_relative_to(root):
            raise UserError(
                f"{pattern} matches nothing in --data {root}. Patterns are relative to that "
                "directory; **/ matches any subdirectories."
            )
    return root, [[path.relative_to(root).as_posix() for path in group] for group in paths]


def _detect_masks(root: Path, names: Sequence[str]) -> list[str]:
    """Return the masks among `names`, by sampling each series, or by keywords if that fails."""
    series, stems = _group_series(names), Counter(split_suffix(name)[0] for name in names)

    def classify_series(group: list[str]) -> list[str] | None:
        """Return the masks of a series, or None if the sampled files are blank."""
        sample = group[:: -(-len(group) // SAMPLED_FILE_COUNT)]
        results = {_is_mask_like(root / name) for name in sample} - {None}
        # Such as a.jpg and a.png.
        has_shared_stems = all(stems[split_suffix(name)[0]] > 1 for name in sample)
        if len(results) > 1 and not (has_shared_stems or _has_keyword(group[0], MASK_WORDS)):
            return [name for name in group if _is_mask_like(root / name)]
        return None if not results else group if True in results else []

    series_masks = list(
        track_progress(map_in_threads(classify_series, series), len(series), "detecting masks")
    )
    masks = [name for group in series_masks for name in group or ()]
    suffixes = {split_suffix(name)[1] for name in masks}
    blank_series = [s for s, result in zip(series, series_masks, strict=True) if result is None]
    for group in blank_series:
        # Negative examples, such as healthy cases, may be in a separate directory.
        is_similar = len(group) > 1 and split_suffix(group[0])[1] in suffixes
        masks += group if is_similar or _has_keyword(group[0], MASK_WORDS) else []
    words = re.compile("|".join(IMAGE_WORDS))
    masks = [n for n in masks if _has_keyword(n, MASK_WORDS) or not _has_keyword(n, words)] or masks
    if 0 < len(masks) < len(names):
        return sorted(masks)
    readable = Image.registered_extensions()
    named_masks = (group for group in series if _has_keyword(group[0], MASK_WORDS))
    return [
        name for group in named_masks if split_suffix(group[0])[1] in readable for name in group
    ]


def _has_keyword(name: str, words: re.Pattern[str]) -> bool:
    return any(map(words.fullmatch, extract_words(name)))


def _group_series(names: Sequence[str]) -> list[list[str]]:
    """Group files by directory, suffix and the words that are frequent in their directory."""
    words = {name: {w for w in extract_words(get_stem(name)) if not w.isdigit()} for name in names}
    sizes = Counter(map(get_directory, names))
    counts = Counter((get_directory(name), word) for name in names for word in words[name])
    series = defaultdict(list)
    for name in names:
        directory = get_directory(name)
        common = (word for word in words[name] if counts[directory, word] >= sizes[directory] / 10)
        series[directory, split_suffix(name)[1], *sorted(common)].append(name)
    return list(series.values())


def _is_mask_like(path: Path) -> bool | None:
    """Return whether an image is piecewise constant or noisy black and white; None if blank."""
    try:
        code_indices, _, codes = read_mask(path, Resolution(None))
    except DECODING_ERRORS:
        return False  # also raised for a photo's color count
    if len(codes) == 1:
        return None
    if len(codes) < MIN_PHOTO_LEVELS and not codes[0].is_lossy:
        return True
    histogram = np.bincount(
        [code.grey or 0 for code in codes], [code.pixel_count for code in codes], 256
    )
    midtone_count = histogram[DARK_THRESHOLD:BRIGHT_THRESHOLD].sum()
    max_midtone_count = min(3 * histogram[BRIGHT_THRESHOLD:].sum(), code_indices.size / 8)
    if all(code.grey is not None for code in codes) and midtone_count < max_midtone_count:
        return True
    cropped = code_indices[:-1, :-1]
    is_flat = (cropped == code_indices[1:, :-1]) & (cropped == code_indices[:-1, 1:])
    flat_foreground = is_flat[cropped != np.argmax([code.pixel_count for code in codes])]
    return bool(not codes[0].is_lossy and flat_foreground.size and flat_foreground.mean() >= 0.5)
