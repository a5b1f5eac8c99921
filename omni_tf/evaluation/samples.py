"""Selecting the samples to score, and rejecting those that would inflate a score."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from omni_tf.config.settings import OUT_OF_FOLD
from omni_tf.datasets.dataset import Dataset, Example
from omni_tf.datasets.decoding.images import DECODING_ERRORS, Resolution, decode_file, open_image
from omni_tf.datasets.duplicates import find_duplicates, match_thumbnails
from omni_tf.datasets.loading import decode_examples
from omni_tf.datasets.mask_checks import find_ambiguities
from omni_tf.datasets.samples import Sample, select_scored_samples
from omni_tf.runtime.messages import UserError, format_truncated_list, raise_errors
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.storage.data_changes import (
    describe_label_changes,
    find_reinterpreted_masks,
    is_same_source,
    restore_recorded_roles,
)
from omni_tf.storage.data_sources import open_stored_dataset, read_stored_variant
from omni_tf.storage.request_resolution import find_suggested_masks
from omni_tf.tasks.task import MIN_COMPARISON_IMAGES


def load_evaluation_samples(
    dataset: Dataset,
    run: RunDirectory,
    requested_split: str | None,
    resolution: Resolution,
    allow_out_of_fold: bool = True,
) -> tuple[str, list[Sample]]:
    """Return the name and the samples of `requested_split`, or of the default split."""
    is_run_data = run.exists and is_same_source(run.read_data_record(), dataset)
    record = run.read_data_record() if is_run_data else None
    dataset = restore_recorded_roles(record, dataset) if record else dataset
    samples = _decode_labeled_samples(dataset, run, record, resolution)
    splits = {
        name: [samples[e.name] for e in getattr(dataset, name) if e.name in samples]
        for name in ("test", "val", "train")
    }
    if record:
        splits = _apply_recorded_roles(record, splits, samples)
        if not requested_split and run.lacks_fold_scores:
            requested_split = next((name for name in ("test", "val") if splits[name]), "train")
        elif allow_out_of_fold and _should_use_folds(record, splits, requested_split):
            names = [name for fold in record["folds"] for name in fold]
            return OUT_OF_FOLD, [samples[name] for name in names if name in samples]
    elif not splits["test"] and not splits["val"]:
        # All images of another data set without splits are held out.
        splits["test"] = splits["train"]
    split = requested_split or ("test" if splits["test"] else "val")
    if not any(map(_has_labels, splits[split])):
        hint = "Try another --split."
        if dataset.is_cityscapes and split == "test":
            hint = "Its test masks are placeholders; --submission writes files for the server."
        raise UserError(f"{dataset.source} has no labels in {split}. {hint}")
    return split, select_scored_samples(splits[split])


def _decode_labeled_samples(
    dataset: Dataset, run: RunDirectory, record: dict[str, Any] | None, resolution: Resolution
) -> dict[str, Sample]:
    """Return the validated samples by name. `record` is None unless `run` trained on `dataset`."""
    decoded = decode_examples(dataset.labeled_examples, dataset.classes, resolution)
    raise_errors(dataset.problems + decoded.problems)
    if not record:
        ambiguities = find_ambiguities(decoded, dataset.classes)
        raise_errors([ambiguity.message for ambiguity in ambiguities if ambiguity.is_fatal])
    samples = decoded.samples
    suggested_masks = find_suggested_masks(run, record["earlier"] if record else None)
    # An unedited suggested mask is a prediction, not ground truth.
    unedited = suggested_masks.find_unedited(
        samples.values(), dataset.classes, [], decoded.problems
    )
    for sample in unedited:
        del samples[sample.name]
    raise_errors(decoded.problems)
    if record and (reinterpreted := find_reinterpreted_masks(record, samples)):
        raise UserError(
            f"{dataset.classes.origin} now gives masks such as {reinterpreted[0]} other classes "
            f"than {run.path} learned from them. Restore it, or train again."
        )
    return samples


def _apply_recorded_roles(
    record: dict[str, Any], splits: Mapping[str, list[Sample]], samples: Mapping[str, Sample]
) -> dict[str, list[Sample]]:
    """Return the splits that the run used, even if the data's split lists have changed since."""
    inherited = [s for s in splits["train"] if s.name in record["test"] and record["earlier"]]
    used_names = record["train"].keys() | record["val"].keys()
    return {
        "test": [sample for sample in splits["test"] + inherited if sample.name not in used_names],
        "val": [sample for name, sample in samples.items() if name in record["val"]],
        "train": [sample for name, sample in samples.items() if name in record["train"]],
    }


def _should_use_folds(
    record: dict[str, Any], splits: Mapping[str, list[Sample]], requested_split: str | None
) -> bool:
    if not record["folds"]:
        return False
    if not requested_split:
        return len(splits["test"]) < MIN_COMPARISON_IMAGES
    return requested_split == OUT_OF_FOLD or (requested_split == "val" and not splits["val"])


def _has_labels(sample: Sample) -> bool:
    return bool(sample.ground_truth and sample.ground_truth.find_classes().any())


def attach_nodata_mask(sample: Sample) -> Sample:
    """Return `sample` with the pixels that `predict` makes void, which the cache does not store."""
    path, levels = sample.example.image, sample.cache_entry.resolution.levels
    if not (path.is_file() and _may_have_nodata(path)):
        return sample
    return replace(sample, nodata_mask=decode_file(path, levels).nodata_mask)


def _may_have_nodata(path: Path) -> bool:
    """Return False if the header rules nodata out, which saves decoding most images again."""
    with suppress(*DECODING_ERRORS), open_image(path) as image:
        return image.format in ("TIFF", "JPEG2000") or image.has_transparency_data
    return True


def find_label_changes(dataset: Dataset, run: RunDirectory, resolution: Resolution) -> list[str]:
    """Return a line for each change to the train and val labels since the run's training."""
    if not is_same_source(record := run.read_data_record(), dataset):
        return []
    samples = decode_examples(dataset.labeled_examples, dataset.classes, resolution).samples
    changes = [
        line for role in ("train", "val") for line in describe_label_changes(record, samples, role)
    ]
    if held_out := [e.name for e in dataset.val + dataset.test if e.name in record["train"]]:
        names = format_truncated_list(held_out, 3)
        changes.append(f"labeled images: {len(held_out)} now held out ({names})")
    return changes


def require_same_classes(dataset: Dataset, run: RunDirectory) -> None:
    names = run.read_data_record()["classes"]
    if dataset.is_cityscapes and names == [*dataset.classes.names, "background"]:
        raise UserError(
            f"{run.path} has the thesis's split, which trains on official val images, so it "
            "cannot be scored on the official split. Omit --data to score it on the thesis's."
        )
    if dataset.classes.names != names:
        raise UserError(
            f"{dataset.source} has the classes {format_truncated_list(dataset.classes.names, 30)}, "
            f"but the run has {format_truncated_list(names, 30)}. "
            "They must be the same, in the same order."
        )


def reject_training_samples(model: ModelDirectory, samples: Sequence[Sample]) -> None:
    """Raise if the thumbnail of a sample matches one of the model's training images."""
    resolution = Resolution.from_settings(model.spec.settings)
    thumbnails = np.array([s.with_resolution(resolution).cache_entry.thumbnail for s in samples])
    matches = match_thumbnails(model.read_training_thumbnails(), thumbnails)
    if leaked := [samples[index].name for index in np.unique(matches[matches >= 0])]:
        raise UserError(
            f"{model.name} trained on {len(leaked)} of the images to score, or on duplicates of "
            f"them: {format_truncated_list(leaked)}. Its score would be inflated. "
            "Remove them, or use another --split."
        )


def reject_training_duplicates(run: RunDirectory, samples: Sequence[Sample]) -> None:
    """Raise if a sample that is new to the run is an augmented duplicate of a training image."""
    record = run.read_data_record()
    checked = {digests[0] for role in ("val", "test") for digests in record[role].values()}
    if not (unchecked := [sample for sample in samples if sample.digest not in checked]):
        return
    try:
        dataset = open_stored_dataset(run, read_stored_variant(run))
    except UserError:
        return  # without the training images, only the models' thumbnails can be checked
    examples = [Example(e.name, e.image) for e in dataset.examples if e.name in record["train"]]
    decoded = decode_examples(examples, dataset.classes, unchecked[0].cache_entry.resolution)
    matches = find_duplicates(decoded.get_samples(examples), unchecked)
    if duplicates := [unchecked[index].name for index in np.unique(matches[matches >= 0])]:
        raise UserError(
            f"{run.path} trained on duplicates of {format_truncated_list(duplicates)}, whose "
            "scores would be inflated. Remove them, or use another --split."
        )
