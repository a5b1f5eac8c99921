"""Read a directory in one of the known `LAYOUTS`."""

from pathlib import Path

from omni_tf.datasets.dataset import (
    Dataset,
    list_image_files,
    pair_by_name,
    resolve_path_case,
    split_suffix,
)
from omni_tf.datasets.readers.layouts import DEFAULT_SPLITS, LAYOUTS, NAMED_SPLITS, Layout
from omni_tf.datasets.readers.split_names import infer_role, infer_roles
from omni_tf.runtime.messages import format_truncated_list

Stems = list[tuple[str, Path]]


def read_directory(root: Path) -> Dataset | None:
    """Return the dataset in `root`, or None if it matches no known layout."""
    for layout in LAYOUTS:
        markers = [path for marker in layout.markers if (path := resolve_path_case(root, marker))]
        if len(markers) == len(layout.markers):
            break
    else:
        return None

    dataset = Dataset(root, layout.name, layout.classes(markers[0]))
    splits = {split: role for role, names in layout.splits.items() for split in names}
    if layout.splits in (DEFAULT_SPLITS, NAMED_SPLITS):
        splits = {name: role for name, role in splits.items() if name == "."}
        splits |= _find_split_directories(dataset, layout)
    for split, role in splits.items():
        _read_split(dataset, layout, role, split)
    return dataset


def _find_split_directories(dataset: Dataset, layout: Layout) -> dict[str, str]:
    """Return the role of each top-level split directory, and add a note on skipped ones."""
    roles, skipped_directories = {}, []
    for name in sorted(path.name for path in dataset.root.glob("[!.]*") if path.is_dir()):
        has_images, has_masks = (
            any(
                "{}" in template and resolve_path_case(dataset.root, template.format(name))
                for template in templates
            )
            for templates in (layout.images, layout.masks)
        )
        is_split = has_masks or (has_images and layout.images != ("{}",))
        if role := infer_role(name, allow_extra_words=is_split):
            roles[name] = role
        elif has_images and has_masks and layout.images != layout.masks:
            skipped_directories.append(f"{name}/")
    if skipped_directories:
        dataset.notes.append(
            f"{format_truncated_list(skipped_directories)} has images and masks, but is not read. "
            "To use a directory, put train, val or test in its name."
        )
    return dict(sorted(roles.items(), key=lambda item: item[1] != "train"))


def _read_split(dataset: Dataset, layout: Layout, role: str, split: str) -> None:
    suffixes = tuple(suffix.casefold() for suffix in layout.mask_suffixes)
    listings = (_list_stems(dataset.root, directory.format(split)) for directory in layout.images)
    images = []
    for stem, path in next(filter(None, listings), []):
        stem = stem.removesuffix(layout.image_suffix.casefold())
        if reason := layout.skipped.get(stem.rpartition("/")[2]):
            dataset.notes.append(f"Skipped {path}: {reason}.")
        elif not (layout.requires_mask_suffix and stem.endswith(suffixes)):
            images.append((stem, path))

    pairs: dict[Path, Path] = {}
    for directory in () if split in layout.unlabeled_splits else layout.masks:
        masks = [
            (stem, path)
            for stem, path in _list_stems(dataset.root, directory.format(split))
            if (stem.endswith(suffixes) or not layout.requires_mask_suffix)
            # labelme also saves each mask as an array.
            and not (path.suffix == ".npy" and "JPEGImages" in layout.images)
        ]
        if masks and not images:
            dataset.problems.append(
                f"{masks[0][1].parent} has masks, but {layout.images[0].format(split)} has no "
                "images. Add them, or export with the images."
            )
            return
        new_pairs, problems = pair_by_name(images, masks, suffixes)
        pairs = new_pairs | pairs
        dataset.problems += problems
    if not images and role in ("val", "test") and (images := _list_stems(dataset.root, split)):
        dataset.notes.append(
            f"{split}/ has no {layout.images[0].format(split)}, so its {len(images):,} files are "
            "held out but not scored."
        )
    subdirectories = {stem.rpartition("/")[0] for stem, _ in images if role == "train"}
    roles = infer_roles(subdirectories, dataset.notes)
    for stem, image in images:
        image_role = roles[stem.rpartition("/")[0]] if role == "train" else role
        dataset.add_example(image_role, image, pairs.get(image))


def _list_stems(root: Path, relative_path: str) -> Stems:
    if not (directory := resolve_path_case(root, relative_path)):
        return []
    return [(split_suffix(name)[0], directory / name) for name in list_image_files(directory)]
