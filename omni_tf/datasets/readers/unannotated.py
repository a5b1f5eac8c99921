"""Exported images without annotations: either pure background, or not yet labeled."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from PIL import Image

from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.cache import get_file_signature
from omni_tf.datasets.decoding.images import DECODING_ERRORS
from omni_tf.datasets.suggested_masks import is_suggested
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import (
    compute_fingerprint,
    ensure_cached_directory,
    read_json,
    write_json,
)
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.runtime.parallel import map_in_threads

# Up to the larger of these, unannotated images are assumed to be negative examples.
MAX_ASSUMED_COUNT, MAX_ASSUMED_FRACTION = 3, 0.05


def resolve_unannotated(dataset: Dataset, names: Collection[str], unannotated: str | None) -> None:
    """Apply `--unannotated` to the examples in `names`, or raise if it is required and unset."""
    if not names:
        return
    total = len(dataset.labeled_examples)
    first_names = format_truncated_list(sorted(names), 3)
    summary = f"{len(names):,} of {total:,} exported images have no annotation ({first_names})"
    max_count = min(max(MAX_ASSUMED_COUNT, MAX_ASSUMED_FRACTION * total), total / 2)
    if unannotated is None and len(names) > max_count:
        raise UserError(
            f"{dataset.root}: {summary}, and the export does not record whether they were "
            "reviewed. Add --unannotated unlabeled if they are not labeled yet, or "
            "--unannotated background if they contain no objects."
        )
    if unannotated != "unlabeled":
        hint = "" if unannotated else " If they are not labeled yet, add --unannotated unlabeled."
        dataset.notes.append(f"{summary}, and count as background.{hint}")
        return
    dataset.notes.append(f"{summary}, and count as unlabeled.")
    for role in "train", "val", "test":
        examples = [
            replace(example, mask=None, annotation_path=None) if example.name in names else example
            for example in getattr(dataset, role)
        ]
        setattr(dataset, role, examples)
    dataset.unlabeled += [example for example in dataset.train if not example.mask]
    dataset.train = [example for example in dataset.train if example.mask]


def find_blank_masks(dataset: Dataset) -> set[str]:
    """Return the names of the examples whose mask has only the exporter's background color.

    Images from `suggest` are excluded: there, a blank mask is a suggestion or its correction.
    """
    masks = {
        example.name: example.mask
        for example in dataset.examples
        if example.mask and example.mask.is_file() and not is_suggested(example.name)
    }
    background = dataset.classes.labels[dataset.classes.background].color or (0, 0, 0)

    def is_blank(path: Path) -> bool:
        try:
            with Image.open(path) as mask:
                colors = mask.convert("RGB").getcolors(1)
        except DECODING_ERRORS:
            return False  # reported when the masks are decoded
        return bool(colors and colors[0][1] == background)

    def write_index(directory: Path) -> None:
        results = map_in_threads(is_blank, masks.values())
        blank_flags = track_progress(results, len(masks), "scanning masks")
        names = [name for name, flag in zip(masks, blank_flags, strict=True) if flag]
        write_json(directory / "blank.json", names)

    version = background, [(name, get_file_signature(path)) for name, path in masks.items()]
    directory = ensure_cached_directory(
        f"blank-{compute_fingerprint(dataset.root)}", version, write_index
    )
    return set(read_json(directory / "blank.json"))
