"""Select val samples and cross-validation folds without splitting a group of related samples."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from omni_tf.datasets.duplicates import get_source_key
from omni_tf.datasets.groups import (
    MAX_GROUP_FRACTION,
    Group,
    find_independent_units,
    get_photo_keys,
    group_by_key,
    group_related_samples,
    sort_from_end,
)
from omni_tf.datasets.samples import Sample, select_scored_samples
from omni_tf.datasets.suggested_masks import is_suggested
from omni_tf.runtime.files import compute_fingerprint

VAL_FRACTION = 0.2
MIN_VAL_MASKS = 3  # beside sparse labels, whose score says little about masks
MAX_VAL_OVERSHOOT = 1.25  # the factor by which whole groups may exceed the target count


def assign_folds(
    samples: Sequence[Sample], fold_count: int, previous_folds: Sequence[Sequence[str]] = ()
) -> list[list[str]]:
    """Assign whole units to folds of similar size, keeping `previous_folds` if possible."""
    samples = _filter_evaluable(samples)
    groups = find_independent_units(samples) if samples else []
    units = [[samples[index].name for index in group] for group in groups]
    units.sort(key=lambda unit: (-len(unit), compute_fingerprint("fold", min(unit))))
    folds: list[list[str]] = [[] for _ in range(min(fold_count, len(units)))]
    previous_index = {name: index for index, fold in enumerate(previous_folds) for name in fold}
    new_units = []
    for unit in units:
        votes = Counter(previous_index[name] for name in unit if name in previous_index)
        if votes and len(previous_folds) == len(folds):
            folds[votes.most_common(1)[0][0]].extend(unit)
        else:
            new_units.append(unit)
    for unit in new_units:
        min(folds, key=len).extend(unit)
    return folds if all(folds) else assign_folds(samples, fold_count)


def select_val_samples(
    samples: Sequence[Sample],
    listed_names: Collection[str],
    previous_train: Collection[str] = (),
    previous_val: Collection[str] = (),
) -> list[Sample]:
    """Return about VAL_FRACTION of `samples`, in whole groups.

    `listed_names` and at least one sample of each class remain for training. A previous split is
    kept: new samples join val only if they are related to it, or to reach the target count.
    """
    sparse = [sample for sample in samples if sample.has_sparse_labels]
    samples = _filter_evaluable(samples)
    if not samples:
        return []
    sparse = [] if samples[0].has_sparse_labels else sparse  # those that only train
    names = [sample.name for sample in samples]
    groups = sorted(
        group_related_samples(samples),
        key=lambda group: min(compute_fingerprint("val", names[index]) for index in group),
    )
    selection = _ValSelection(samples, listed_names, sparse)
    val_count = max(MIN_VAL_MASKS if sparse else 1, round(VAL_FRACTION * len(samples)))
    val_count = min(val_count, len(selection.available))
    if val_indices := {index for index, name in enumerate(names) if name in previous_val}:
        train_indices = {index for index, name in enumerate(names) if name in previous_train}
        selection.restore_split(groups, train_indices, val_indices)
        selection.add_groups(groups, val_count, MAX_VAL_OVERSHOOT * val_count)
        if selection.selected:
            return [samples[index] for index in sorted(selection.selected)]
    selection.add_groups(groups, val_count, MAX_VAL_OVERSHOOT * val_count)
    selection.add_groups(sorted(groups, key=len), val_count / 2, MAX_GROUP_FRACTION * len(samples))

    # With too few groups, cut the largest at its end, where only one frame adjoins the rest.
    largest_first = sorted(groups, key=len, reverse=True)
    order = [index for group in largest_first for index in sort_from_end(samples, group)]
    ordered_names = [names[index] for index in order]
    for keys in get_photo_keys(ordered_names), map(get_source_key, ordered_names):
        if len(selection.selected) < val_count / 2:
            selection.add_groups(group_by_key(order, keys), val_count, len(samples) / 2)
    indices = selection.selected or [next(n for n in order if n in selection.available)]
    return [samples[index] for index in sorted(indices)]


class _ValSelection:
    """The indices selected for val so far, and those that are still available."""

    def __init__(
        self, samples: Sequence[Sample], listed_names: Collection[str], others: Sequence[Sample]
    ) -> None:
        self.selected: Group = []
        unlisted = {n for n, sample in enumerate(samples) if sample.name not in listed_names}
        self.available = unlisted or set(range(len(samples)))
        self._has_class = np.array([_find_present_classes(sample) for sample in samples])
        self._train_counts = self._has_class.sum(0) + sum(
            map(_find_present_classes, others), np.int64(0)
        )

    def restore_split(self, groups: Iterable[Group], train: set[int], val: set[int]) -> None:
        """Reselect the groups with a `val` index; only those indices if it also has `train`."""
        self.available -= train
        for group in (group for group in groups if not val.isdisjoint(group)):
            allowed = self.available if train.isdisjoint(group) else val
            self._add_indices([index for index in group if index in allowed])

    def add_groups(self, groups: Iterable[Group], target_count: float, max_count: float) -> None:
        """Select available groups until `target_count` is reached, within `max_count`."""
        for group in groups:
            if len(self.selected) >= target_count:
                return
            group_counts = self._has_class[group].sum(0)
            keeps_classes = (self._train_counts > group_counts)[group_counts > 0].all()
            has_capacity = len(self.selected) + len(group) <= max_count
            if keeps_classes and has_capacity and self.available.issuperset(group):
                self._add_indices(group)

    def _add_indices(self, indices: Group) -> None:
        self.selected += indices
        self.available.difference_update(indices)
        self._train_counts -= self._has_class[indices].sum(0)


def _find_present_classes(sample: Sample) -> np.ndarray:
    """Return whether the ground truth contains each class index other than void."""
    assert sample.ground_truth
    return sample.ground_truth.find_classes()


def _filter_evaluable(samples: Sequence[Sample]) -> list[Sample]:
    """Return the annotated samples that `suggest` did not export, and masks if there are any.

    Exported ones are biased: they are unusually hard, and their masks began as predictions.
    """
    annotated = [
        sample
        for sample in samples
        if sample.ground_truth
        and _find_present_classes(sample).any()
        and not is_suggested(sample.name)
    ]
    masks = [sample for sample in annotated if not sample.has_sparse_labels]
    return masks or select_scored_samples(annotated)
