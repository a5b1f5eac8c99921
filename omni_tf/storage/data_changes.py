"""Comparing a dataset with a run's data record."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.readers.split_names import infer_role
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.split import Split
from omni_tf.runtime.files import compute_file_digest
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import RunDirectory

DataRecord = dict[str, Any]  # `data` in run.json


def collect_digests(samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the digests of each labeled sample's image, label file and label mapping, by name."""
    return {s.name: [s.digest, *s.ground_truth.digests] for s in samples if s.ground_truth}


def compute_content_digest(sample: Sample) -> str:
    """Return a digest of the pixels and labels that is independent of the file encoding."""
    assert sample.ground_truth
    digest = hashlib.sha256(np.ascontiguousarray(sample.read_pixels()).data)
    labels = sample.ground_truth.labels
    tables = [labels.get_label_sets()] if labels.get_label_sets else []
    for array in labels(), sample.ground_truth.count_labels(), *tables:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def match_digests(samples: Sequence[Sample], record: DataRecord | None) -> dict[str, list[str]]:
    """Return `collect_digests`, with the recorded digests for files that were only re-encoded."""
    current = collect_digests(samples)
    if record:
        recorded, content = record["train"] | record["val"], record["content"]
        for sample in samples:
            name = sample.name
            is_rewritten = name in content and name in current and current[name] != recorded[name]
            if is_rewritten and compute_content_digest(sample) == content[name]:
                current[name] = recorded[name]
    return current


def compute_content_digests(samples: Sequence[Sample], record: DataRecord | None) -> dict[str, str]:
    """Return each sample's content digest. Those of unchanged files are taken from `record`."""
    recorded = record["train"] | record["val"] if record else {}
    content = record["content"] if record else {}
    current = match_digests(samples, record)

    def get_digest(sample: Sample) -> str:
        is_known = sample.name in content and current[sample.name] == recorded[sample.name]
        return content[sample.name] if is_known else compute_content_digest(sample)

    return dict(zip(current, map_in_threads(get_digest, samples), strict=True))


def describe_label_changes(
    record: DataRecord, samples: Mapping[str, Sample], role: str
) -> list[str]:
    """Return lines that list the removed and the edited images of `role` in `record`."""
    present = [samples[name] for name in record[role] if name in samples]
    return _describe_changes(role, record[role], match_digests(present, record))


def _describe_changes(role: str, previous: DataRecord, current: DataRecord) -> list[str]:
    title = {"train": "labeled images", "val": "val images"}[role]
    changes = {
        "added": [name for name in current if name not in previous],
        "removed": [name for name in previous if name not in current],
        "edited": [name for name in current if previous.get(name, current[name]) != current[name]],
    }
    return [
        f"{title}: {len(names)} {change} ({format_truncated_list(names, 3)})"
        for change, names in changes.items()
        if names
    ]


def is_same_source(record: DataRecord, dataset: Dataset) -> bool:
    """Return whether `record` describes `dataset`, even if its directory has moved."""
    if record["sources"] == dataset.sources:
        return True
    paths = {example.name: example.image for example in dataset.train}
    name, (digest, *_) = next(iter(record["train"].items()))
    return paths.keys() >= record["train"].keys() and digest == compute_file_digest(paths[name])


def has_unchanged_images(record: DataRecord, dataset: Dataset) -> bool:
    """Return whether any of the images that the run trained on is unchanged."""
    recorded = (example for example in dataset.examples if example.name in record["train"])
    return any(
        e.image.is_file() and compute_file_digest(e.image) == record["train"][e.name][0]
        for e in recorded
    )


def restore_recorded_roles(record: DataRecord, dataset: Dataset) -> Dataset:
    """Return `dataset` with the roles in `record`, if that has `uses_recorded_roles` set.

    Such a run ignored split lists and directories like `train2`, so their labeled images are
    omitted unless it recorded them.
    """
    if not record["uses_recorded_roles"]:
        return dataset
    recorded_roles = {name: role for role in ("train", "val", "test") for name in record[role]}
    known_directories = {name.partition("/")[0] for name in recorded_roles}
    is_val_sampled = not record["val"].keys() <= {example.name for example in dataset.val}

    def is_ignored(name: str, role: str) -> bool:
        directory, slash, _ = name.partition("/")
        is_new_directory = bool(slash) and directory not in known_directories
        is_new_split = is_new_directory and bool(infer_role(directory, allow_extra_words=True))
        return (role == "val" and is_val_sampled) or (role in ("train", "val") and is_new_split)

    reassigned = replace(dataset, train=[], val=[], test=[], unlabeled=[])
    for role in "train", "val", "test", "unlabeled":
        for example in getattr(dataset, role):
            if not example.mask:
                getattr(reassigned, role).append(example)
            elif example.name in recorded_roles or not is_ignored(example.name, role):
                getattr(reassigned, recorded_roles.get(example.name, role)).append(example)
    return reassigned


def is_split_unchanged(record: DataRecord, split: Split) -> bool:
    current = match_digests(split.labeled, record), match_digests(split.val, record)
    return (record["train"], record["val"]) == current


def describe_differences(old: DataRecord, new: DataRecord) -> list[str]:
    """Return the differences between two records that make their models incomparable.

    Test and unlabeled images may differ.
    """
    lines = []
    if old["classes"] != new["classes"]:
        before, after = (format_truncated_list(record["classes"]) for record in (old, new))
        lines.append(f"classes: were {before}; are {after}")
    for role in "train", "val":
        lines += _describe_changes(role, old[role], new[role])
    if get_bands(old) != get_bands(new):
        before, after = (format_truncated_list(get_bands(record)) for record in (old, new))
        lines.append(f"bands: were {before or 'all'}; are {after or 'all'}")
    if not lines and old["folds"] != new["folds"]:
        lines.append(f"folds: were {len(old['folds'])}; are {len(new['folds'])}")
    if lines and old["cityscapes"] and new["cityscapes"] not in (None, old["cityscapes"]):
        lines.insert(0, describe_variant_change(old["cityscapes"], new["cityscapes"]))
    if lines and old["sources"] != new["sources"]:
        before, after = (format_truncated_list(record["sources"]) for record in (old, new))
        lines.insert(0, f"data: was {before}; is {after}")
    return lines


def get_bands(record: DataRecord) -> tuple[int, ...]:
    """Return the recorded --bands, or () if all bands are used."""
    return tuple(record["levels"]["bands"]) if record["levels"] else ()


def describe_variant_change(old: DataRecord, new: DataRecord) -> str:
    return f"Cityscapes: was read as {old}; is {new}"


def find_reinterpreted_masks(record: DataRecord, samples: Mapping[str, Sample]) -> list[str]:
    """Return the labeled images whose files are unchanged, but now map to other classes."""
    current = collect_digests([samples[name] for name in record["train"] if name in samples])
    previous = record["train"]
    return [
        name
        for name, digest in current.items()
        if digest != previous[name] and digest[:2] == previous[name][:2]
    ]


def build_data_mismatch_error(run: RunDirectory, lines: Sequence[str]) -> UserError:
    return UserError(
        f"{run.path} was trained on other data:\n  " + "\n  ".join(lines) + "\n"
        "If you corrected or added labels, repeat the `omni-tf run` command to retrain. Otherwise "
        "use another --run, or add --overwrite to the `run` or `train` command, without --name, "
        "to replace all models."
    )
