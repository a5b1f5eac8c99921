"""Read labels from outside the data set: saved predictions and partial masks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from omni_tf.datasets import cityscapes
from omni_tf.datasets.classes import VOID, ClassTable, Label
from omni_tf.datasets.dataset import Dataset, list_image_files, split_suffix
from omni_tf.datasets.decoding.cache import MaskCacheEntry, cache_masks
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.decoding.masks import PixelCode
from omni_tf.datasets.loading import check_mask_pair
from omni_tf.datasets.mask_encoding import infer_encoding
from omni_tf.datasets.name_lookup import NameIndex
from omni_tf.datasets.samples import Mask, Sample
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError, format_truncated_list, raise_errors

PREDICTION_MANIFEST = "predictions.json"

NAME_PREFIX_PATTERN = re.compile(r"(.+)[-_. ][^/]*")  # a name without its last word


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest that `predict` wrote to `directory`, keyed by output file, or None."""
    if not (directory / PREDICTION_MANIFEST).exists():
        return None
    try:
        manifest = read_json(directory / PREDICTION_MANIFEST)
        sections = {key: manifest[key] for key in ("classes", "predictions", "extras")}
        return sections | {"objects": manifest.get("objects", {})}
    except (ValueError, KeyError, TypeError):
        return None


def find_prediction_files(
    directory: Path, dataset: Dataset, samples: Sequence[Sample]
) -> dict[str, Path]:
    """Return each sample's prediction file, from the manifest or else among the JSON files."""
    predictions = (read_manifest(directory) or {}).get("predictions", {})
    names_by_image = {Path(image): name for name, image in predictions.items()}
    if all(sample.example.image in names_by_image for sample in samples):
        files = {
            sample.name: directory / names_by_image[sample.example.image] for sample in samples
        }
    else:  # the images have moved, or another program wrote the files
        names = list(predictions) or [
            p.relative_to(directory).as_posix() for p in directory.rglob("*.json")
        ]
        files = match_files_to_samples(directory, "--predictions", dataset, samples, names)
    missing = [s.name for s in samples if s.name not in files or not files[s.name].exists()]
    raise_errors([f"{directory} has no prediction for {name}." for name in missing])
    return files


def load_predicted_masks(
    directory: Path, dataset: Dataset, samples: Sequence[Sample]
) -> list[Mask]:
    """Return a mask for each sample, with class indices or, for Cityscapes, labelIds."""
    files = match_files_to_samples(directory, "--predictions", dataset, samples)
    missing = [sample.name for sample in samples if sample.name not in files]
    raise_errors(
        [f"{directory} has no prediction for {name}; name a PNG after it." for name in missing]
    )
    entries = cache_masks([files[sample.name] for sample in samples], Resolution((1, 1)))
    problems = _check_mask_pairs(entries, samples)
    codes = {entry.source: entry.codes for entry in entries if not entry.error}
    classes = dataset.classes
    if dataset.is_cityscapes:
        classes = _infer_cityscapes_classes([code for mask in codes.values() for code in mask])
    encoding, encoding_problems = infer_encoding(codes, ClassTable(classes.labels, classes.origin))
    if encoding_problems:  # the class list is right, since it matches the ground truth
        encoding_problems.append(
            "Predictions must use the values of the ground truth masks. Check whether those in "
            f"{directory} count classes from another number."
        )
    raise_errors(problems + encoding_problems)
    tables = [encoding.build_table(codes[entry.source]) for entry in entries]
    if encoding.name != "colors" and not dataset.is_cityscapes:
        _validate_label_offset(directory, entries, tables, samples, classes)
    if dataset.is_cityscapes:
        label_ids = np.zeros(256, np.uint8)
        label_ids[: len(classes)] = [int(name) for name in classes.names]
        tables = [label_ids[table] for table in tables]
    return [Mask(entry, table) for entry, table in zip(entries, tables, strict=True)]


def _validate_label_offset(
    directory: Path,
    entries: Sequence[MaskCacheEntry],
    tables: Sequence[np.ndarray],
    samples: Sequence[Sample],
    classes: ClassTable,
) -> None:
    """Raise if another offset of the values matches the true class areas much better."""
    codes = [code for entry in entries for code in entry.codes]
    pixels, values = np.array([(code.pixel_count, code.value or 0) for code in codes]).T
    true_counts = np.sum(
        [sample.ground_truth.count_labels() for sample in samples if sample.ground_truth], axis=0
    )

    def compute_mismatch(indices: np.ndarray) -> float:
        return np.abs(np.bincount(indices, pixels, 256) - true_counts)[:VOID].sum() / pixels.sum()

    mismatch = compute_mismatch(np.concatenate(tables))
    for offset in 0, 1:
        is_in_range = offset <= values.min() < values.max() < offset + len(classes)
        if is_in_range and mismatch > 0.25 and compute_mismatch(values - offset) < mismatch / 4:
            descriptions = [f"{label.value} for {label.name}" for label in classes.labels]
            raise UserError(
                f"The masks in {directory} seem to count classes from {offset}, but "
                f"{classes.origin} has {format_truncated_list(descriptions, 4)}. Save them with "
                "those values."
            )


def _infer_cityscapes_classes(codes: Sequence[PixelCode]) -> ClassTable:
    """Return a table of labelIds, or of trainIds if only those explain `codes`.

    In both, a class is named by its labelId.
    """
    values = {code.value for code in codes} - {None, 0}
    colors_by_id = {c.label_id: c.color for c in cityscapes.CLASSES}
    if values <= {*range(len(colors_by_id)), VOID} and not values <= colors_by_id.keys():
        labels = [
            Label(str(i), value, color) for value, (i, color) in enumerate(colors_by_id.items())
        ]
        return ClassTable([*labels, Label("void", VOID, (0, 0, 0), True)], "Cityscapes' trainIds")
    ids = range(cityscapes.LABEL_ID_COUNT)
    if any(code.value is None for code in codes):
        ids = [0, *colors_by_id]  # type: ignore[assignment]
    return ClassTable([Label(str(i), i, colors_by_id.get(i, (0, 0, 0))) for i in ids], "Cityscapes")


def load_partial_masks(
    directory: Path, dataset: Dataset, samples: Sequence[Sample], resolution: Resolution
) -> dict[str, Mask]:
    """Return the partial masks in `directory` by sample name. Void marks an unknown class."""
    files = match_files_to_samples(directory, "--partial-masks", dataset, samples)
    if not files:
        raise UserError(f"--partial-masks {directory} has no mask named after an unlabeled image.")
    samples = [sample for sample in samples if sample.name in files]
    entries = cache_masks([files[sample.name] for sample in samples], resolution)
    codes = {entry.source: entry.codes for entry in entries if not entry.error}
    classes = cityscapes.build_class_table() if dataset.is_cityscapes else dataset.classes
    encoding, encoding_problems = infer_encoding(codes, classes, white_is_void=True)
    raise_errors(_check_mask_pairs(entries, samples) + encoding_problems)
    masks = (Mask(entry, encoding.build_table(codes[entry.source])) for entry in entries)
    return {sample.name: mask for sample, mask in zip(samples, masks, strict=True)}


def _check_mask_pairs(entries: Sequence[MaskCacheEntry], samples: Sequence[Sample]) -> list[str]:
    return [
        problem
        for entry, sample in zip(entries, samples, strict=True)
        for problem in check_mask_pair(sample.cache_entry, entry)
    ]


def match_files_to_samples(
    directory: Path,
    flag: str,
    dataset: Dataset,
    samples: Sequence[Sample],
    file_names: Sequence[str] = (),
) -> dict[str, Path]:
    """Return each sample's file, named after its image with optional added words: a_pred.png."""
    if not directory.is_dir():
        raise UserError(f"{flag} {directory} is not a directory.")
    requested = {sample.name: sample.example for sample in samples}
    index = NameIndex([*dataset.examples, *requested.values()])
    candidates = defaultdict(list)
    for file in file_names or list_image_files(directory):
        stem, stripped_count = split_suffix(file)[0], 0
        while not (names := index.find_by_path(stem)) and (
            match := NAME_PREFIX_PATTERN.fullmatch(stem)
        ):
            stem, stripped_count = match[1], stripped_count + 1
        if len(names & requested.keys()) == 1:
            (name,) = names & requested.keys()
            distance = (len(names) > 1, not file.endswith("_labelIds.png"), stripped_count)
            candidates[name].append((distance, directory / file))

    files, problems = {}, []
    for name, matches in candidates.items():
        nearest = [file for distance, file in matches if distance == min(matches)[0]]
        files[name] = nearest[0]
        if len(nearest) > 1:
            problems.append(f"{format_truncated_list(nearest)} all match {name}. Keep one of them.")
    raise_errors(problems)
    return files
