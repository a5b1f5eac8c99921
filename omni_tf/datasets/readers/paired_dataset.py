"""Build a `Dataset` from matched images and masks: splits, classes and merged masks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from omni_tf.datasets.classes import AssumedClasses, ClassTable
from omni_tf.datasets.dataset import Dataset, resolve_path_case
from omni_tf.datasets.decoding.cache import get_file_signature
from omni_tf.datasets.decoding.images import DECODING_ERRORS, Resolution, describe_decoding_error
from omni_tf.datasets.decoding.masks import read_mask
from omni_tf.datasets.readers.layouts import CLASS_LISTS
from omni_tf.datasets.readers.matching import (
    IMAGE,
    MASK,
    Match,
    extract_words,
    format_pattern_flags,
    get_directory,
    get_stem,
    list_shortened_stems,
)
from omni_tf.datasets.readers.split_names import infer_role, infer_roles
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import compute_fingerprint, ensure_cached_directory
from omni_tf.runtime.messages import UserError, format_truncated_list, raise_errors
from omni_tf.runtime.parallel import map_in_threads


def build_paired_dataset(
    root: Path,
    layout: str,
    images: Sequence[str],
    match_groups: Sequence[Sequence[Match]],
    input_directory: Path,
    is_explicit: bool = False,
) -> Dataset:
    """Return the dataset of `match_groups`. Raises UserError if the pairing is ambiguous.

    If `is_explicit`, the user selected the files with --images and --masks.
    """
    dataset = Dataset(root, layout, _find_class_table(root, match_groups[0][0].mask))
    path_prefix = (
        "" if root == input_directory else f"{root.relative_to(input_directory).as_posix()}/"
    )
    all_matches = [match for group in match_groups for match in group]

    def format_ambiguity(reason: str, pair_index: int, hint: str) -> str:
        pairs = ((image, match.mask) for match in all_matches for image in match.images)
        return (
            f"{input_directory} can be read in more than one way, since {reason}. Choose one:\n"
            f"{format_pattern_flags(pairs, pair_index, images, path_prefix)}\n{hint}"
        )

    def format_mask_conflict(image: str) -> str:
        masks = format_truncated_list([match.mask for match in by_image[image]], 4)
        reason = f"{image} has the masks {masks}"
        hint = "Masks of disjoint regions of one class are merged if --masks matches them all."
        return format_ambiguity(reason, MASK, hint)

    ambiguous = [match for match in all_matches if len(match.images) > 1]
    if len(ambiguous) > max(1, len(all_matches) / 2):
        first = ambiguous[0]
        reason = f"{format_truncated_list(first.images, 4)} all match the mask {first.mask}"
        hint = "If those are the bands of one image, save them as one TIFF, and use --bands."
        raise UserError(format_ambiguity(reason, IMAGE, hint))
    by_image = _group_by_image(dataset, match_groups)
    multi_mask_images = {image: group for image, group in by_image.items() if len(group) > 1}
    instance_masks = {
        image: [match.mask for match in group] for image, group in multi_mask_images.items()
    }
    conflicting = [
        image for image, group in multi_mask_images.items() if not _are_instance_masks(group)
    ]
    if conflicting and not (is_explicit and len(dataset.classes) == 2):
        raise UserError(format_mask_conflict(conflicting[0]))
    if instance_masks and len(dataset.classes) > 2:
        masks = format_truncated_list(next(iter(instance_masks.values())), 3)
        raise UserError(
            f"{masks} are masks of one image. Merging requires exactly two classes, but "
            f"{dataset.classes.origin} has {len(dataset.classes)}."
        )
    merged = {}
    if instance_masks:
        merged = _merge_masks(root, instance_masks, {*conflicting}, format_mask_conflict)

    auxiliary_images = {name for match in all_matches for name in match.alternatives}
    stems = {(get_directory(name), get_stem(name)) for name in by_image}
    auxiliary_images |= {
        n for n in images if any((get_directory(n), s) in stems for s in list_shortened_stems(n))
    }
    used_directories = {get_directory(name) for name in by_image}
    directory_keys = set(map(_extract_non_split_words, used_directories))
    split_paths = _get_split_paths([*images, *(group[0].mask for group in by_image.values())])
    roles, unused = infer_roles({*split_paths.values()}, dataset.notes), []
    for image in images:
        role, directory = roles[split_paths[image]], get_directory(image)
        if group := by_image.get(image):
            role = roles[split_paths[group[0].mask]] if role == "train" else role
            first_mask = root / group[0].mask
            annotation_path = first_mask if image in merged else None
            dataset.add_example(role, root / image, merged.get(image, first_mask), annotation_path)
        elif is_explicit or (
            image not in auxiliary_images and _extract_non_split_words(directory) in directory_keys
        ):
            dataset.add_example(role, root / image, None)
        else:
            unused.append(image)
    reason = "have no masks, and are used only if you pass their directory to --unlabeled"
    report_unused(dataset, unused, reason)
    if instance_masks:
        names = format_truncated_list(list(instance_masks), 2)
        dataset.notes.append(f"Merged the masks of each image that has several, such as {names}.")
    return dataset


def _group_by_image(
    dataset: Dataset, match_groups: Sequence[Sequence[Match]]
) -> dict[str, list[Match]]:
    """Return each image's masks, and report masks that do not match exactly one image."""
    by_image, root = defaultdict(list), dataset.root
    main_directories = [
        Counter(get_directory(m.images[0]) for m in group if m.images).most_common(1)
        for group in match_groups
    ]
    claimed_directories = {name for counts in main_directories for name, _ in counts}
    for group, main_directory in zip(match_groups, main_directories, strict=True):
        for match in group:
            # Ignore images in a directory that pairs with another mask directory.
            is_unrelated = (
                get_directory(image) in claimed_directories - {main_directory[0][0]}
                for image in match.images
            )
            if not match.images or all(is_unrelated):
                dataset.problems.append(
                    f"{root / match.mask} has no image of its name. Add one or remove the mask."
                )
            elif len(match.images) > 1:
                candidates = format_truncated_list(match.images)
                dataset.problems.append(
                    f"{candidates} all match the mask {root / match.mask}. Rename or remove one, "
                    "or select the files with --images and --masks."
                )
            else:
                by_image[match.images[0]].append(match)
    return by_image


def _are_instance_masks(group: Sequence[Match]) -> bool:
    """Return whether the masks are in one directory and their names differ only in numbers."""
    words = {
        frozenset(w for w in extract_words(get_stem(m.mask)) if not w.isdigit()) for m in group
    }
    is_same_directory = len({get_directory(match.mask) for match in group}) == 1
    return is_same_directory and (len(words) == 1 or all(match.is_instance_mask for match in group))


def _merge_masks(
    root: Path,
    instance_masks: Mapping[str, Sequence[str]],
    require_disjoint: set[str],
    format_conflict: Callable[[str], str],
) -> dict[str, Path]:
    """Return, for each image, the path of a binary mask that is the union of its masks.

    Raises UserError if masks overlap enough to be alternative annotations. The limit is stricter
    for the images in `require_disjoint`.
    """
    files = {image: f"{compute_fingerprint(image)}.png" for image in instance_masks}

    def merge_image_masks(directory: Path, image: str) -> str:
        union, areas = np.array(False), []
        for name in instance_masks[image]:
            try:
                code_indices, size, codes = read_mask(root / name, Resolution(None))
            except DECODING_ERRORS as error:
                return f"{root / name} cannot be read: {describe_decoding_error(error)}."
            if union.ndim and union.shape != size:
                return f"{root / name} and {instance_masks[image][0]} differ in size."
            is_valid = np.array([not code.is_nodata or code.value in (0, 255) for code in codes])
            threshold = 128 if codes[0].is_lossy or is_valid.sum() > 2 else 1
            is_object = [code.value is None or code.value >= threshold for code in codes]
            object_mask = (is_valid & is_object)[code_indices]
            union = union | object_mask
            areas.append(int(object_mask.sum()))
        Image.fromarray(255 * np.uint8(union)).save(directory / files[image], compress_level=1)
        max_overlap = (
            min(filter(None, areas), default=0) / 10
            if image in require_disjoint
            else union.sum() / 2
        )
        return format_conflict(image) if sum(areas) - union.sum() > max_overlap else ""

    def write_merged_masks(directory: Path) -> None:
        results = map_in_threads(partial(merge_image_masks, directory), instance_masks)
        with closing(results):  # waits for the threads, before `directory` is removed
            problems = track_progress(results, len(instance_masks), "merging masks")
            raise_errors(list(islice(filter(None, problems), 1)))

    names = (name for group in instance_masks.values() for name in group)
    version = [(name, get_file_signature(root / name)) for name in names]
    directory = ensure_cached_directory(
        f"merged-{compute_fingerprint(root, list(instance_masks))}", version, write_merged_masks
    )
    return {image: directory / file for image, file in files.items()}


def _get_split_paths(names: Sequence[str]) -> dict[str, str]:
    """Return each file's directory, plus the split word of names such as train_1 and test_1."""
    splits = {
        name: next((word for word in sorted(extract_words(get_stem(name))) if infer_role(word)), "")
        for name in names
    }
    split_directories = {
        get_directory(name) for name, word in splits.items() if infer_role(word) == "train"
    }
    return {
        name: f"{get_directory(name)}/{word}".strip("/")
        if get_directory(name) in split_directories
        else get_directory(name)
        for name, word in splits.items()
    }


def _extract_non_split_words(directory: str) -> frozenset[str]:
    return frozenset(
        word for word in extract_words(directory) if not (infer_role(word) or word.isdigit())
    )


def report_unused(dataset: Dataset, names: Sequence[str], reason: str) -> None:
    if names:
        dataset.notes.append(f"Images such as {format_truncated_list(names, 3)} {reason}.")


def _find_class_table(root: Path, mask: str) -> ClassTable:
    """Return the classes from the outermost class list between `root` and `mask`."""
    for directory in reversed(Path(mask).parents):
        for name, read in CLASS_LISTS.items():
            if path := resolve_path_case(root / directory, name):
                return read(path)
    return AssumedClasses(root / "classes.txt")
