"""Infer how a data set's masks encode their classes, from all masks together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from omni_tf.datasets.classes import VOID, ClassTable, Color
from omni_tf.datasets.decoding.array_files import is_array_file
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.decoding.masks import (
    BRIGHT_THRESHOLD,
    DARK_THRESHOLD,
    JPEG_MASK_MESSAGE,
    PixelCode,
    read_mask,
)
from omni_tf.datasets.weak_labels import MIN_VOID_FRACTION
from omni_tf.runtime.messages import format_truncated_list

BLACK: Color = (0, 0, 0)
WHITE: Color = (255, 255, 255)
BINARY, SOFT, ONE_BASED = "0 and 255", "black and white, with soft edges", "numbers from 1"
INSTANCES, ONE_HOT = "a number for each object", "one-hot"
CLASS_INDICES, STROKES = "class indices", "scribbles numbered from 1"
MIN_OBJECT_COUNT, MAX_SAMPLED_MASKS, MAX_SAMPLED_OBJECTS = 4, 6, 50

CodesByPath = Mapping[Path, Sequence[PixelCode]]


@dataclass(frozen=True)
class Encoding:
    name: str
    lookup_class: Callable[[PixelCode], int | None]

    def get_class(self, code: PixelCode) -> int | None:
        """Return the class index, or None. A nodata value is void unless it is a class's value."""
        if code.is_nodata and code.value is None:
            return VOID
        index = self.lookup_class(code)
        return VOID if index is None and code.is_nodata else index

    def build_table(self, codes: Sequence[PixelCode]) -> np.ndarray:
        """Return the class of each of a mask's codes."""
        return np.array([self.get_class(code) for code in codes], np.uint8)

    def describe_mapping(self, masks: CodesByPath, classes: ClassTable) -> str:
        """Return a sentence that says which values became which class."""
        if self.name in (SOFT, INSTANCES):
            black_class = self.get_class(PixelCode(0, BLACK, 0)) or 0
            black_range = "below 128" if self.name == SOFT else "0"
            black_name, other_name = classes.names[black_class], classes.names[1 - black_class]
            return f"{self.name}: {black_range} is {black_name}, the rest is {other_name}"
        index_by_key, clauses = {}, []
        for code in {code[:2]: code for mask in masks.values() for code in mask}.values():
            if code.is_nodata and code.value is None:
                clauses.append("nodata is void")
                continue
            is_number = (
                self.name in ("numbers", ONE_BASED, CLASS_INDICES, STROKES) or not code.color
            )
            key = (code.value or 0,) if is_number else code.color or ()
            if (index := self.get_class(code)) is not None:
                is_grey = self.name not in ("colors", ONE_HOT) and len(set(key)) == 1
                index_by_key[key[:1] if is_grey else key] = index
        clauses[:0] = [
            f"{' '.join(map(str, key))} is {'void' if index == VOID else classes.names[index]}"
            for key, index in sorted(index_by_key.items())
        ]
        return f"{self.name}: {format_truncated_list(clauses, 6)}"


def infer_encoding(
    masks: CodesByPath, classes: ClassTable, white_is_void: bool = False
) -> tuple[Encoding, list[str]]:
    """Return the first encoding that maps every code in `masks`, and a list of problems.

    If none does, return the one that maps the most pixels; the problems name the other values.
    """
    if masks and all(map(is_array_file, masks)):
        encoding = Encoding(CLASS_INDICES, lambda code: _lookup_value(code.value, classes))
        return encoding, _list_unknown_codes(masks, encoding, classes)
    lossy = [path for path, mask in masks.items() if mask[0].is_lossy]
    if one_hot := _find_one_hot_encoding(masks, classes):
        return one_hot
    pixels: Counter[tuple[int | None, Color | None, bool]] = Counter()
    for code in (code for mask in masks.values() for code in mask if not code.is_lossy):
        pixels[code.value, code.color, code.is_nodata] += code.pixel_count
    # Merged, since thousands of masks share a few codes.
    lossless = [
        PixelCode(v, color, n, is_nodata=is_nodata) for (v, color, is_nodata), n in pixels.items()
    ]

    def count_unmapped_pixels(encoding: Encoding) -> int:
        return sum(code.pixel_count for code in lossless if encoding.get_class(code) is None)

    candidates = _list_candidate_encodings(lossless, classes, white_is_void)
    encoding = min(candidates, key=count_unmapped_pixels)
    if (lossy or count_unmapped_pixels(encoding)) and not white_is_void:
        conventions = _iter_conventions(_drop_nodata(masks), classes)
        matching = [candidate for candidate in conventions if candidate.name == SOFT or not lossy]
        if len(matching) == 1:
            name, lookup = matching[0].name, matching[0].lookup_class
            return Encoding(name, lambda c: None if _is_void_nodata(c) else lookup(c)), []
    has_unmapped_pixels = count_unmapped_pixels(encoding) > 0
    problems = _list_unknown_codes(masks, encoding, classes) if has_unmapped_pixels else []
    if problems and classes.is_assumed:
        valid_codes = [code for code in lossless if not _is_void_nodata(code)]
        problems = [_describe_missing_class_list(valid_codes, classes)]
    elif problems and (offset_problem := _describe_off_by_one(masks, encoding, classes)):
        problems = [offset_problem]
    problems += [
        f"{path} cannot be read: {JPEG_MASK_MESSAGE}. JPEG is supported only for two classes in "
        "black and white."
        for path in lossy
    ]
    if encoding.name == "numbers" and (conflict := _find_palette_conflict(masks)):
        problems.append(
            f"{conflict[0]} and {conflict[1]} give one color different palette indices, so the "
            f"indices are not classes. Give each class its color in {classes.origin}: `name R G B`."
        )
    return encoding, problems


def _list_unknown_codes(masks: CodesByPath, encoding: Encoding, classes: ClassTable) -> list[str]:
    """Return a problem for each lossless mask with codes that `encoding` does not map."""
    return [
        _describe_unknown_codes(path, unknown, encoding, classes)
        for path, mask in masks.items()
        if (unknown := [c for c in mask if encoding.get_class(c) is None and not c.is_lossy])
    ]


def _is_void_nodata(code: PixelCode) -> bool:
    """Return whether `code` is nodata that cannot be a class, as 0 and 255 can."""
    return code.is_nodata and code.value not in (0, 255)


def _drop_nodata(masks: CodesByPath) -> CodesByPath:
    valid = {path: [c for c in codes if not _is_void_nodata(c)] for path, codes in masks.items()}
    return {path: codes for path, codes in valid.items() if codes}


def _find_one_hot_encoding(
    masks: CodesByPath, classes: ClassTable
) -> tuple[Encoding, list[str]] | None:
    """Return the encoding of masks with a band for each class and its problems, or else None."""
    vectors = {code.color for mask in _drop_nodata(masks).values() for code in mask}
    if not all(vector and sum(vector) <= 1 for vector in vectors):
        return None
    band_counts = {len(vector or ()) for vector in vectors}
    active_vectors = {vector for vector in vectors if vector and any(vector)}
    if not active_vectors or active_vectors <= classes.by_color.keys():
        return None
    band_count, has_empty_pixels = max(band_counts), len(vectors) > len(active_vectors)
    # The bands follow the class values, with or without the void ones, or omit the background.
    all_indices = [
        classes.by_value[value] for value in sorted(label.value for label in classes.labels)
    ]
    class_indices = [index for index in all_indices if index != VOID]
    foreground = [index for index in class_indices if index != classes.background]
    layouts = [(all_indices, VOID), (class_indices, VOID)]
    layouts += [(foreground, classes.background)] if classes.has_background else []
    for indices, empty_index in layouts:
        if band_counts == {len(indices)} and not (classes.is_assumed and has_empty_pixels):
            identity = np.eye(band_count, dtype=int).tolist()
            lookup: dict[Color | None, int] = dict(zip(map(tuple, identity), indices, strict=True))
            lookup[(0,) * band_count] = empty_index
            break
    else:
        return Encoding(ONE_HOT, lambda _: None), [
            f"Masks such as {next(iter(masks))} are one-hot, with "
            f"{format_truncated_list(sorted(band_counts))} bands, but {classes.origin} names "
            f"{len(classes)} classes. List one class for each band there, in their order, after "
            "`background` if that has no band."
        ]
    return Encoding(ONE_HOT, lambda code: lookup.get(code.color)), []


def _iter_conventions(masks: CodesByPath, classes: ClassTable) -> Iterator[Encoding]:
    """Yield the conventional encodings that map all `masks`, despite the values in `classes`."""
    unique_codes = {code[:2]: code for mask in masks.values() for code in mask}.values()
    greys, values = {code.grey for code in unique_codes}, {code.value for code in unique_codes}
    indices = [classes.by_value[label.value] for label in classes.labels]
    is_implicit = classes.has_implicit_values or classes.is_assumed
    is_one_based = values - {VOID} <= {*range(1, len(indices) + 1)} and {1, len(indices)} <= values
    if is_implicit and is_one_based:
        yield Encoding(
            ONE_BASED, lambda c: VOID if c.value == VOID else indices[(c.value or 0) - 1]
        )
        return
    if classes.has_implicit_values and _are_numbered_strokes(masks, classes):
        by_value = {0: VOID} | dict(enumerate(indices, 1))
        yield Encoding(STROKES, lambda code: by_value[code.value or 0])
        return
    if [label.value for label in classes.labels] == [*range(len(indices))] and None not in greys:
        levels = sorted(grey or 0 for grey in greys)
        levels = levels[:-1] if levels[len(indices) :] == [VOID] and len(indices) > 2 else levels
        steps = np.diff(levels)
        if len(levels) == len(indices) > 2 and not levels[0] and np.ptp(steps) <= 1 < steps.min():
            index_by_level = {VOID: VOID} | dict(zip(levels, indices, strict=True))
            yield Encoding("evenly spaced grey levels", lambda code: index_by_level[code.grey or 0])
    if len(classes) == len(indices) == 2:
        black_class = _get_black_class(classes)
        if None not in greys and _are_soft(masks):
            yield Encoding(
                SOFT, lambda code: 1 - black_class if (code.grey or 0) >= 128 else black_class
            )
        elif (
            len(unique_codes) == 2
            and any(map(_is_zero, unique_codes))
            and not classes.has_distinct_colors
        ):
            yield Encoding(
                "two values", lambda code: black_class if _is_zero(code) else 1 - black_class
            )
        elif len(unique_codes) > MIN_OBJECT_COUNT and _are_instances(masks, classes.is_assumed):
            # 255 is void, unless the object numbers reach it.
            void = None if values - {None, *range(VOID - 1), VOID} else VOID

            def get_class(code: PixelCode) -> int:
                if _is_zero(code):
                    return black_class
                return VOID if void == (code.value or -1) else 1 - black_class

            yield Encoding(INSTANCES, get_class)


def _are_numbered_strokes(masks: CodesByPath, classes: ClassTable) -> bool:
    """Return whether 0 is unpainted and the classes count from 1, as in ilastik and napari.

    Unless the list names the background, 0 may be that. A directory without the last number may
    hold full masks that count from 0.
    """
    last_value, values_by_directory = len(classes.labels), defaultdict[Path, set[int | None]](set)
    for path, codes in masks.items():
        values_by_directory[path.parent] |= {code.value for code in codes}
    unpainted_fractions = [
        np.average([code.value == 0 for code in codes], weights=[c.pixel_count for c in codes])
        for codes in masks.values()
    ]
    background_value = classes.labels[classes.background].value + 1
    last_count = sum(any(code.value == last_value for code in codes) for codes in masks.values())
    return (
        classes.has_named_background
        and bool(np.median(unpainted_fractions) >= MIN_VOID_FRACTION)
        and last_count >= min(2, len(masks))  # or else it may be a stray value
        and all(
            {background_value, last_value} <= values <= {*range(last_value + 1)}
            for values in values_by_directory.values()
        )
    )


def _get_black_class(classes: ClassTable) -> int:
    """Return the index of the class that is black in a binary mask."""
    if classes.by_value[VOID] != VOID:
        return 1 - classes.by_value[VOID]
    if len(classes.by_color) == 2:
        return classes.by_color.get(BLACK, classes.background)
    return classes.background


def _is_zero(code: PixelCode) -> bool:
    return code.value == 0


def _are_soft(masks: CodesByPath) -> bool:
    """Return whether the greys are blends of black and white, rather than classes or errors."""
    codes = [code for mask in masks.values() for code in mask]
    max_grey = max(code.grey or 0 for code in codes)
    if any(code.is_area for code in codes) or max_grey < BRIGHT_THRESHOLD:
        return False
    mid_greys = [
        [code.grey or 0 for code in mask if code.grey not in (0, 255)]
        for mask in masks.values()
        if not mask[0].is_lossy
    ]
    blend_counts = [sum(grey >= DARK_THRESHOLD for grey in greys) for greys in mid_greys]
    is_common = sum(map(bool, blend_counts)) > max(1, len(blend_counts) / 2)
    return all(
        not greys or count > 1 or (is_common and (count or len(greys) > 2))
        for greys, count in zip(mid_greys, blend_counts, strict=True)
    )


def _are_instances(masks: CodesByPath, strict: bool) -> bool:
    """Return whether each value marks one object. A class would have several components.

    `strict` also requires values that are unique across masks, or sequential in each.
    """
    from scipy import ndimage

    key_sets = [
        {c[:2] for c in mask if not _is_zero(c) and c.value != VOID} for mask in masks.values()
    ]
    key_counts = Counter(key for entry in key_sets for key in entry)
    is_sequential = all(
        {value for value, _ in entry} == {*range(1, len(entry) + 1)} for entry in key_sets
    )
    is_numbered = max(key_counts.values()) == 1 or (
        is_sequential and len({*map(len, key_sets)}) > 1
    )
    multi_object = [
        path for path, entry in zip(masks, key_sets, strict=True) if {v for v, _ in entry} - {1}
    ]
    if (strict and not is_numbered) or len(multi_object) < max(2, len(masks) / 4):
        return False
    are_objects = []
    for path in multi_object[:: -(-len(multi_object) // MAX_SAMPLED_MASKS)]:
        indices, _, codes = read_mask(path, Resolution(None))
        boxes = enumerate(ndimage.find_objects(indices.astype(np.int32) + 1))
        objects = [entry for entry in boxes if not (_is_zero(c := codes[entry[0]]) or c.is_nodata)]
        for index, box in objects[:MAX_SAMPLED_OBJECTS]:
            component_count = ndimage.label(indices[box] == index, np.ones((3, 3)))[1]
            are_objects.append(component_count == 1 and codes[index].pixel_count > 4)
    return bool(np.mean(are_objects) >= 0.75)


def _describe_missing_class_list(codes: Sequence[PixelCode], classes: ClassTable) -> str:
    are_colors = any(code.value is None for code in codes)
    keys = {(code.color or ()) if are_colors else (code.value or 0,) for code in codes}
    formatted = [" ".join(map(str, key)) for key in sorted(keys)]
    lines = [
        f"`{name} {text}`" if are_colors else f"`{text} {name}`"
        for name, text in zip(("background", "leaf"), formatted, strict=False)
    ]
    return (
        f"The masks have {len(formatted)} {'colors' if are_colors else 'values'} "
        f"({format_truncated_list(formatted, 12)}), and there is no {classes.origin} to name "
        f"them. Write it with one line for each, such as {' and '.join(lines)}. If each number is "
        "one object of a single class, write just the two names."
    )


def _describe_off_by_one(masks: CodesByPath, encoding: Encoding, classes: ClassTable) -> str:
    """Return the problem of masks with values from 0 to N and a list of N lines, or ""."""
    unknown = {
        (path, code.value)
        for path, codes in masks.items()
        for code in codes
        if encoding.get_class(code) is None and not code.is_lossy
    }
    count = len(classes.labels)
    if (
        not classes.has_implicit_values
        or encoding.name == "colors"
        or {v for _, v in unknown} != {count}
    ):
        return ""
    paths = format_truncated_list(sorted(path for path, _ in unknown), 3)
    return (
        f"{paths} has the label {count}, but the {count} lines of {classes.origin} count from 0. "
        "If the masks count classes from 1, add a first line there: `void` if 0 marks unlabeled "
        "pixels, or `background` if it is a class. Otherwise add the missing class at the end, or "
        "fix the masks."
    )


def _find_palette_conflict(masks: CodesByPath) -> tuple[Path, Path] | None:
    """Return two masks that give one color different indices, as PNG optimizers do."""
    colors: dict[int | None, set[Color | None]] = defaultdict(set)
    first_use: dict[Color | None, tuple[int | None, Path]] = {}
    conflict = None
    for path, codes in masks.items():
        for code in codes if any(code.value != code.grey for code in codes) else ():
            colors[code.value].add(code.color)
            value, first_path = first_use.setdefault(code.color, (code.value, path))
            if value != code.value and first_path != path:
                conflict = first_path, path
    # One shared palette may repeat a color, but never gives an index two colors.
    return conflict if any(len(used) > 1 for used in colors.values()) else None


def _list_candidate_encodings(
    codes: Sequence[PixelCode], classes: ClassTable, white_is_void: bool
) -> list[Encoding]:
    by_color = {WHITE: VOID} | classes.by_color
    colors = Encoding("colors", lambda code: by_color.get(code.color or ()))
    # If 0 occurs, -1 is the conventional ignore index. Otherwise it may be a class.
    by_value = ({-1: VOID} if any(map(_is_zero, codes)) else {}) | classes.by_value
    numbers = Encoding(
        "numbers", lambda code: None if code.value is None else by_value.get(code.value)
    )
    # PNG optimizers turn grey masks into palette ones, whose indices are then arbitrary.
    greys = Encoding("grey levels", lambda code: _lookup_value(code.grey, classes))
    binary_table = {BLACK: classes.background, WHITE: 1 - classes.background}
    binary = Encoding(BINARY, lambda code: binary_table.get(code.color or ()))

    candidates = []
    used = {code.color for code in codes}
    if classes.has_distinct_colors and _has_multiple_classes(colors, codes):
        candidates.append(colors)
    white_is_one = WHITE in used and all(c.value != 1 or c.color == WHITE for c in codes)
    is_listed = classes.by_value[VOID] != VOID  # as in `255 background`
    if len(classes) == 2 and white_is_one and not white_is_void and not is_listed:
        candidates.append(binary)
    if _has_multiple_classes(greys, codes):
        candidates.append(greys)
    if not classes.has_distinct_colors:
        return [*candidates, numbers]
    # As a fallback, prefer colors to palette indices if any pixel is not grey.
    has_color = any(code.color and code.grey is None for code in codes)
    return [*candidates, *((colors, numbers) if has_color else (numbers, colors))]


def _has_multiple_classes(encoding: Encoding, codes: Sequence[PixelCode]) -> bool:
    return len({encoding.get_class(code) for code in codes} - {None, VOID}) > 1


def _lookup_value(value: int | None, classes: ClassTable) -> int | None:
    return None if value is None else classes.by_value.get(value)


def _describe_unknown_codes(
    path: Path, codes: list[PixelCode], encoding: Encoding, classes: ClassTable
) -> str:
    codes = sorted(codes, key=lambda code: -code.pixel_count)
    if encoding.name == "colors" or any(code.value is None for code in codes):
        hint = (
            "Export masks without smoothing, or add that color there; the name `void` ignores it"
            if classes.has_distinct_colors
            else "Color masks need a distinct color for each class there: `name R G B`"
        )
        colors = format_truncated_list(
            [" ".join(map(str, code.color or [code.value])) for code in codes]
        )
        return f"{path} has the color {colors}, which is not listed in {classes.origin}. {hint}."
    values = format_truncated_list([code.value for code in codes])
    if encoding.name == BINARY:
        return f"{path} has the value {values} among masks of 0 and 255. Export it unsmoothed."
    known = sorted(value for value, index in classes.by_value.items() if index != VOID)
    return (
        f"{path} has the label {values}, but the classes in {classes.origin} run from "
        f"{known[0]} to {known[-1]}, and void is {VOID}. Fix the mask or add the class."
    )
