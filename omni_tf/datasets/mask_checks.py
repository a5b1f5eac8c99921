"""Find masks that are valid but probably do not mean what their class list says."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from omni_tf.datasets.classes import (
    BACKGROUND,
    UNKNOWN_NAMES,
    UNLABELED_NAMES,
    VOID,
    ClassTable,
    normalize_name,
)
from omni_tf.datasets.loading import DecodedExamples
from omni_tf.datasets.mask_encoding import BINARY, CLASS_INDICES, ONE_BASED, ONE_HOT, SOFT, WHITE
from omni_tf.datasets.samples import Mask
from omni_tf.runtime.messages import format_truncated_list

MAX_SAMPLED_MASKS, MAX_SAMPLED_LINES = 12, 256
MAX_RAMP_WIDTH, MIN_RAMP_COUNT, MIN_RAMP_FRACTION = 4, 30, 0.4
MIN_DOMINANT_FRACTION = 0.8
MAX_BORDER_WIDTH, MIN_BORDER_FRACTION = 24, 0.25
OUTLINE_NAMES = re.compile("bound|border|edge|outline|contour|membrane|rim", re.IGNORECASE)


class Ambiguity(NamedTuple):
    message: str
    is_fatal: bool  # false if the class list states the ambiguous values explicitly


def _list_labeled_masks(decoded: DecodedExamples) -> list[tuple[str, Mask]]:
    """Return the mask files that count as labels, by name, without those of boxes."""
    labeled = (
        name
        for name, sample in decoded.samples.items()
        if sample.ground_truth and not sample.example.weak_labels.boxes
    )
    return [(name, decoded.masks[name]) for name in labeled if name in decoded.masks]


def collect_mask_warnings(decoded: DecodedExamples, classes: ClassTable) -> list[str]:
    ground_truths = {name: s.ground_truth for name, s in decoded.samples.items() if s.ground_truth}
    masks = {
        name: mask for name, mask in _list_labeled_masks(decoded) if ground_truths[name].is_dense
    }
    present = {name: set(mask.table.tolist()) for name, mask in masks.items()}
    notes = []
    blank = [name for name, indices in present.items() if indices <= {classes.background, VOID}]
    if blank:
        notes.append(
            f"{len(blank):,} masks are all {classes.names[classes.background]} or void, so their "
            f"images may not be labeled yet: {format_truncated_list(blank, 3)}"
        )
    is_present = np.any([item.find_classes() for item in ground_truths.values()], axis=0)
    if decoded.masks and ground_truths and not is_present[: len(classes)].all():
        absent = [name for index, name in enumerate(classes.names) if not is_present[index]]
        notes.append(f"{len(absent)} classes are in no mask: {format_truncated_list(absent)}")
    void_names = [
        label.name for label in classes.labels if label.void and label.name.lower() != "void"
    ]
    if classes.is_text_list and void_names:
        notes.append(
            f"{format_truncated_list(void_names)} in {classes.origin} is read as void, which is "
            "neither trained on nor scored. If it is a class, rename it."
        )
    thumbnails = (sample.cache_entry.thumbnail for sample in decoded.samples.values())
    if present and all(thumbnail.max() < 17 for thumbnail in thumbnails):
        notes.append("All images are nearly black. Check them in figures/check.png.")
    index_sets = list(present.values())
    has_both_forms = {0, VOID} in index_sets and {0, 1} in index_sets
    if len(classes) == 2 and has_both_forms and {0, 1, VOID} not in index_sets:
        notes.append(f"Some masks have 1 and others {VOID}, which is therefore read as void.")
    return notes


def find_ambiguities(decoded: DecodedExamples, classes: ClassTable) -> Iterator[Ambiguity]:
    """Find masks that fit their class list, but more likely mean something else."""
    groups = defaultdict(list)
    for name, mask in _list_labeled_masks(decoded):
        groups[decoded.samples[name].example.source_classes or classes].append(mask)
    for source_classes, masks in groups.items():
        subset = masks[:: -(-len(masks) // MAX_SAMPLED_MASKS)]
        encoding = decoded.encodings[source_classes]
        if encoding == CLASS_INDICES:
            continue
        is_explicit = WHITE in source_classes.by_color or source_classes.by_value[VOID] != VOID
        if encoding == BINARY or (encoding == SOFT and not is_explicit):
            yield from _check_inversion(subset, source_classes)
        if encoding == ONE_HOT:
            yield from _check_band_order(subset, classes, source_classes)
        yield from _check_unlabeled_class(masks, classes, source_classes)
        if encoding in ("numbers", "grey levels"):
            yield from _check_unknown_heading(masks, source_classes)
            yield from _check_one_based(masks, subset, source_classes)
        if encoding in ("numbers", "grey levels", ONE_BASED):
            offset = int(encoding == ONE_BASED)
            yield from _check_interpolation(subset, source_classes, offset)


def _extract_border(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])


def _compute_border_fractions(masks: Sequence[Mask]) -> np.ndarray:
    """Return each value's fraction of the pixels along the masks' borders. White is 255."""
    fractions = np.zeros(256)
    for mask in masks:
        border = _extract_border(mask.cache_entry.read_array())
        counts = np.bincount(_get_code_values(mask)[border], minlength=256)
        fractions += counts / len(border) / len(masks)
    return fractions


def _get_code_values(mask: Mask) -> np.ndarray:
    """Return the stored value of each of the mask's codes; that of a grey is its level."""
    greys = [code.grey if code.color else code.value or VOID for code in mask.cache_entry.codes]
    raw_values = [code.value for code in mask.cache_entry.codes] if None in greys else greys
    values = np.array([VOID if v is None or v < 0 else min(v, VOID) for v in raw_values], np.uint8)
    values[(mask.table == VOID) & [code.is_nodata for code in mask.cache_entry.codes]] = VOID
    return values


def _compute_value_fractions(masks: Sequence[Mask]) -> np.ndarray:
    values = np.concatenate([_get_code_values(mask) for mask in masks])
    pixels = [code.pixel_count for mask in masks for code in mask.cache_entry.codes]
    return np.bincount(values, pixels, minlength=256) / sum(pixels)


def _check_inversion(subset: Sequence[Mask], classes: ClassTable) -> Iterator[Ambiguity]:
    if (
        _compute_border_fractions(subset)[128:].sum() >= MIN_DOMINANT_FRACTION
        and _compute_value_fractions(subset)[128:].sum() > 0.5
    ):
        background = classes.names[classes.background]
        foreground = classes.names[1 - classes.background]
        yield Ambiguity(
            f"Masks such as {subset[0].cache_entry.source} are mostly white, up to their borders, "
            f"and white is read as {foreground}. If they are inverted, with black objects on "
            f"white, write `{background} 255 255 255` and `{foreground} 0 0 0` in "
            f"{classes.origin}. If not, write `{background} 0 0 0` and `{foreground} 255 255 255`.",
            is_fatal=classes.origin.lower().endswith("classes.txt"),  # other lists take no colors
        )


def _check_band_order(
    subset: Sequence[Mask], classes: ClassTable, source_classes: ClassTable
) -> Iterator[Ambiguity]:
    """Detect one-hot masks whose background band has another index than in the class list."""
    is_implicit = source_classes.has_implicit_values or source_classes.is_assumed
    if not (source_classes.has_background and is_implicit):
        return
    counts = np.sum([mask.count_labels() for mask in subset], axis=0)[: len(classes)]
    borders = [_extract_border(mask()) for mask in subset]
    border_counts = np.bincount(np.concatenate(borders), minlength=256)
    index = int(counts.argmax())
    is_dominant = border_counts[index] >= MIN_DOMINANT_FRACTION * border_counts.sum()
    if index != classes.background and is_dominant:
        yield Ambiguity(
            f"In one-hot masks such as {subset[0].cache_entry.source}, the band of "
            f"{classes.names[index]} looks like the background. Number the lines of "
            f"{source_classes.origin} in the order of the bands, from 0: `0 name`, and so on.",
            is_fatal=True,
        )


def _check_unlabeled_class(
    masks: Sequence[Mask], classes: ClassTable, source_classes: ClassTable
) -> Iterator[Ambiguity]:
    """Detect a class such as `unlabeled`, which may mean either void or the background."""
    if not source_classes.is_text_list or len(source_classes) < 3:
        return
    present = {index for mask in masks for index in mask.table.tolist()} - {VOID}
    for position, index in enumerate(classes.find_indices(source_classes.names)):
        name = source_classes.names[position]
        is_unknown = position == 0 and UNKNOWN_NAMES.fullmatch(normalize_name(name))
        if index in present and (is_unknown or UNLABELED_NAMES.fullmatch(normalize_name(name))):
            yield Ambiguity(
                f"{source_classes.origin} has the class {name!r}. Rename it to `void` if those "
                "pixels must be neither trained on nor scored, or to `background` or `other` if "
                "the model should predict them.",
                is_fatal=True,
            )


def _check_unknown_heading(masks: Sequence[Mask], classes: ClassTable) -> Iterator[Ambiguity]:
    """Detect a heading that was read as class 0, which leaves the last class without pixels."""
    if not classes.has_implicit_values or classes.background != 1 or classes.by_value[0] != 0:
        return
    fractions = _compute_value_fractions(masks)
    if not fractions[len(classes.labels) - 1] and fractions[0] > fractions[1]:
        yield Ambiguity(
            f"{classes.origin} makes 0 mean {classes.names[0]}, but 0 looks like the background, "
            f"and no mask has {classes.names[-1]}. If its first line is a heading, remove it. If "
            f"not, number its lines: `0 {classes.names[0]}`, and so on.",
            is_fatal=True,
        )


def _is_zero_nodata(masks: Sequence[Mask]) -> bool:
    return any(
        code.is_nodata and code.value == 0 for mask in masks for code in mask.cache_entry.codes
    )


def _is_zero_a_border(subset: Sequence[Mask]) -> bool:
    """Return whether 0 forms thin bands between different values, which rarely touch otherwise."""
    zero_pixels = border_pixels = border_count = contact_count = 0
    for line in _sample_scan_lines(subset):
        starts = np.flatnonzero(np.diff(line)) + 1
        runs, lengths = line[starts], np.diff(starts)
        is_class = (runs != 0) & (runs != VOID)
        is_between = is_class[:-2] & is_class[2:] & (runs[:-2] != runs[2:])
        is_border = is_between & (runs[1:-1] == 0) & (lengths[1:] <= MAX_BORDER_WIDTH)
        zero_pixels += int(np.count_nonzero(line == 0))
        border_pixels += lengths[1:][is_border].sum()
        border_count += is_border.sum()
        contact_count += (is_class[:-1] & is_class[1:]).sum()
    is_frequent = border_count >= max(MIN_RAMP_COUNT, 4 * contact_count)
    return bool(is_frequent and border_pixels >= MIN_BORDER_FRACTION * zero_pixels)


def _sample_scan_lines(subset: Sequence[Mask]) -> Iterator[np.ndarray]:
    """Yield some rows of each mask's values, joined with void between them; then its columns."""
    for mask in subset:
        values = Mask(mask.cache_entry, _get_code_values(mask)).read_full_size()
        for lines in values, values.T:
            step = len(lines) // MAX_SAMPLED_LINES + 1
            yield np.pad(lines[::step], 1, constant_values=VOID).ravel()


def _check_one_based(
    masks: Sequence[Mask], subset: Sequence[Mask], classes: ClassTable
) -> Iterator[Ambiguity]:
    """Detect masks that count from 1; they match a list from 0 if they lack the last class."""
    has_void = any(label.void for label in classes.labels)
    if not classes.has_implicit_values or len(classes) < 3 or has_void:
        return
    fractions, first_name = _compute_value_fractions(masks), classes.names[0]
    absent_count = (fractions[: len(classes)] == 0).sum()
    if not fractions[0]:
        evidence = "no mask has the value 0"
    elif not OUTLINE_NAMES.search(first_name) and _is_zero_a_border(subset):
        evidence = "0 occurs only as a thin border between the other values, as erosion leaves it"
    elif normalize_name(first_name) != BACKGROUND and _is_zero_nodata(subset):
        evidence = "the masks declare 0 as their nodata value"
    elif normalize_name(first_name) == BACKGROUND:
        if (
            fractions[0] > 0.1
            or fractions[1] < 0.5
            or _compute_border_fractions(subset)[:2].sum() < MIN_DOMINANT_FRACTION
        ):
            return
        evidence = (
            f"0 covers only {fractions[0]:.0%} of the masks, and 1 looks like their background"
        )
    elif absent_count >= max(3, len(classes) / 4) and not fractions[VOID]:
        evidence = (
            f"the masks have no other value for unlabeled pixels, and lack {absent_count} classes"
        )
    else:
        return
    yield Ambiguity(
        f"{classes.origin} makes 0 mean {first_name}, but {evidence}. If the masks count classes "
        f"from 1, add `void` as its first line. If not, number its lines: `0 {first_name}`, and "
        "so on.",
        is_fatal=True,
    )


def _check_interpolation(
    subset: Sequence[Mask], classes: ClassTable, offset: int
) -> Iterator[Ambiguity]:
    """Detect the thin ramps of intermediate values that interpolation leaves along edges."""
    if len(classes) < 3:
        return
    edges, ramps, ramp_values = np.zeros((3, 256), int)
    for line in _sample_scan_lines(subset):
        for scan in line, line[::-1]:
            starts = np.flatnonzero(np.diff(scan)) + 1
            runs, lengths = scan[starts], np.diff(starts)
            low, middle, high = runs[:-2], runs[1:-1], runs[2:]
            is_rising = (middle < high) & (high != VOID)
            is_ramp = is_rising & (low < middle) & (lengths[1:] <= MAX_RAMP_WIDTH)
            edges += np.bincount(high[is_rising], minlength=256)
            ramps += np.bincount(high[is_ramp], minlength=256)
            ramp_values += np.bincount(middle[is_ramp], minlength=256)
    if ((ramps >= MIN_RAMP_COUNT) & (ramps >= MIN_RAMP_FRACTION * edges)).any():
        index = classes.by_value.get(int(ramp_values.argmax()) - offset, VOID)
        name = "void" if index == VOID else classes.names[index]
        if not OUTLINE_NAMES.search(name):
            yield Ambiguity(
                f"In masks such as {subset[0].cache_entry.source}, a thin band of {name} runs "
                "along the edges between other classes. Resizing with interpolation causes that: "
                "resize the original masks again, by nearest neighbor. If the band is real, number "
                f"the lines of {classes.origin}: `{offset} {classes.names[0]}`, and so on.",
                classes.has_implicit_values,
            )
