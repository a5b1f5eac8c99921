"""Split a data set into labeled, held-out and unlabeled samples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from omni_tf.config import Size
from omni_tf.config.settings import Levels
from omni_tf.datasets.dataset import Dataset, Example
from omni_tf.datasets.decoding.bands import (
    BandsError,
    compute_levels,
    is_standard_image,
    select_bands,
)
from omni_tf.datasets.decoding.images import (
    DECODING_ERRORS,
    Resolution,
    read_image_size,
    read_values,
)
from omni_tf.datasets.decoding.masks import compute_areas_and_perimeters
from omni_tf.datasets.decoding.mixed_depths import align_with_8_bit_images
from omni_tf.datasets.duplicates import find_duplicates, get_source_key
from omni_tf.datasets.groups import find_related_samples
from omni_tf.datasets.holdout import select_val_samples
from omni_tf.datasets.loading import DecodedExamples, decode_examples
from omni_tf.datasets.mask_checks import collect_mask_warnings, find_ambiguities
from omni_tf.datasets.name_lookup import LabeledSelection, select_labeled
from omni_tf.datasets.samples import Sample, are_labels_sparse, select_scored_samples
from omni_tf.datasets.suggested_masks import SuggestedMasks
from omni_tf.datasets.weak_labels import PARTIAL_MASK
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.runtime.parallel import map_in_threads

MAX_MEASURED_IMAGES = 50
MAX_MEASURED_MASKS, MIN_CLASS_PIXELS = 50, 500  # a class with fewer pixels may be noise
GOLDEN_RATIO = (1 + 5**0.5) / 2
HeldOutDigests = dict[str, dict[str, str]]  # a parent run's digests, by split and image name


@dataclass(frozen=True)
class StoredSplit:
    """The names of the train and val images that a run has recorded."""

    train: Collection[str] = ()
    val: Collection[str] = ()
    is_outdated: bool = False  # its labels have changed, so all checks apply and val may grow


@dataclass(frozen=True)
class Split:
    dataset: Dataset
    resolution: Resolution
    decoded: DecodedExamples
    labeled: list[Sample]
    unselected: list[Sample]  # training images whose masks --labeled leaves out
    val: list[Sample]
    test: list[Sample]
    held_out: list[list[Sample]]  # val and test, including their images without masks
    problems: list[str]
    notes: list[str] = field(default_factory=list)
    is_stored: bool = False  # whether it was restored from a run
    folds: list[list[str]] = field(default_factory=list)  # the labeled names that each fold scores
    is_fold: bool = False  # of cross-validation; `test` is then what this fold scores
    unedited_suggestions: list[str] = field(default_factory=list)  # digests of their mask files

    @property
    def training_examples(self) -> list[Example]:
        """Return the examples of `dataset.train` that are neither held out nor duplicates."""
        names = {sample.name for sample in self.labeled + self.unselected}
        return [example for example in self.dataset.train if example.name in names]

    def build_fold(self, names: Collection[str]) -> "Split":
        """Return the split that holds out the labeled `names` and drops their duplicates."""
        scored = [sample for sample in self.labeled if sample.name in names]
        remaining = [sample for sample in self.labeled if sample.name not in names]
        return replace(
            self,
            labeled=drop_duplicates(
                _drop_related_sparse(remaining, scored, []), [scored], "training", []
            ),
            test=scored,
            held_out=[*self.held_out, scored],
            notes=[],
            folds=[],
            is_fold=True,
        )

    def count_training_labels(self) -> np.ndarray:
        """Count the training pixels of each class, or the annotations of each joint."""
        counts = [
            sample.ground_truth.count_labels() for sample in self.labeled if sample.ground_truth
        ]
        return np.sum(counts, axis=0)[: len(self.dataset.classes)]

    def find_thinnest_class(self) -> tuple[str, float]:
        """Return the name and mean width, at the working resolution, of the thinnest class."""

        def measure_mask(sample: Sample) -> np.ndarray:
            assert sample.ground_truth
            scale = sample.working_size[0] / sample.size[0]
            measurements = compute_areas_and_perimeters(sample.ground_truth.read_full_size())
            return np.vstack([measurements[0], measurements * [[scale**2], [scale]]])

        names = self.dataset.classes.names
        masks = [sample for sample in self.labeled if not sample.has_sparse_labels]
        subset = select_evenly(masks, MAX_MEASURED_MASKS)
        sums = sum(map_in_threads(measure_mask, subset), np.zeros((3, 256)))
        pixels, areas, perimeters = sums[:, : len(names)]
        is_measurable = (pixels >= MIN_CLASS_PIXELS) & (perimeters > 0)
        widths = np.divide(2 * areas, perimeters, np.full(len(names), np.inf), where=is_measurable)
        return names[widths.argmin()], float(widths.min())


def select_evenly[Item](items: Sequence[Item], max_count: int | None) -> list[Item]:
    """Return at most `max_count` evenly spaced `items`, in order. The subsets are nested.

    Files are listed by name, so the subset covers all directories and the length of each video.
    """
    if max_count is None or len(items) <= max_count:
        return list(items)
    ranks = np.arange(len(items)) * GOLDEN_RATIO % 1
    return [items[n] for n in np.sort(np.argsort(ranks)[:max_count])]


def sample_image_sizes(examples: Sequence[Example]) -> list[Size]:
    """Return the image sizes of up to 100 evenly spaced `examples`."""
    sizes = []
    for example in examples[:: len(examples) // 100 + 1]:
        try:
            sizes.append(read_image_size(example.image))
        except DECODING_ERRORS:
            continue  # decoding reports the error
    return sizes or [(16, 16)]


def measure_levels(examples: Sequence[Example], bands: Sequence[int]) -> Levels:
    """Return the bands and the intensity range for a run, from a sample of its training images."""
    paths = [example.image for example in select_evenly(examples, MAX_MEASURED_IMAGES)]

    def iter_values(is_standard: bool) -> Iterator[np.ndarray]:
        for path in paths:
            try:
                values = read_values(path, bool(bands))
                if values is not None and is_standard_image(values) == is_standard:
                    select_bands(values[:1], bands)
                    yield values
            except BandsError as error:
                raise UserError(f"{path} cannot be used: {error}.") from None
            except DECODING_ERRORS:
                continue  # decoding reports the error

    levels = align_with_8_bit_images(compute_levels(iter_values(False), bands), paths)
    return compute_levels(iter_values(True), bands) if bands and not levels.count else levels


def split_dataset(
    dataset: Dataset,
    resolution: Resolution,
    selection: LabeledSelection = None,
    held_out_digests: HeldOutDigests | None = None,
    stored: StoredSplit = StoredSplit(),
    suggested_masks: SuggestedMasks | None = None,
    create_val: bool = True,
) -> Split:
    """Decode the labeled and held-out images of `dataset` and assign them to splits."""
    examples = dataset.train + dataset.val + dataset.test
    decoded = decode_examples(examples, dataset.classes, resolution)
    notes = (
        dataset.notes
        + describe_skipped_files(decoded.skipped)
        + collect_mask_warnings(decoded, dataset.classes)
    )
    problems = dataset.problems + decoded.problems
    is_stored = bool(stored.train) and not stored.is_outdated
    for message, is_fatal in () if problems else find_ambiguities(decoded, dataset.classes):
        (problems if is_fatal and not is_stored else notes).append(message)
    samples = decoded.samples.values()
    unedited = (suggested_masks or SuggestedMasks()).find_unedited(
        samples, dataset.classes, notes, problems
    )
    decoded.samples |= {sample.name: sample.drop_ground_truth() for sample in unedited}
    train, val, test = (
        decoded.get_samples(group) for group in (dataset.train, dataset.val, dataset.test)
    )
    train = _keep_latest_labels(train)

    for role, group in ("val", val), ("test", test):
        expected = (held_out_digests or {}).get(role, {})
        absent = set(expected.values()) - {sample.digest for sample in group}
        recovered = {f.digest: f for f in reversed(train) if f.digest in absent and f.ground_truth}
        train = _move_to_held_out(list(recovered.values())[::-1], train, group)
        unrecovered = absent - recovered.keys()
        if missing := [name for name, digest in expected.items() if digest in unrecovered]:
            problems.append(
                f"The run in --from held out {format_truncated_list(missing, 3)} for {role}, "
                f"which {dataset.source} lacks. Give --data that run's data first, then the new "
                "labels."
            )
    exempt_names = [*stored.train, *stored.val] if is_stored else []
    train = drop_duplicates(train, [val, test], "training", notes, exempt_names)
    if create_val and not any(sample.ground_truth for sample in val):
        new_val = [sample for sample in train if sample.name in stored.val and sample.ground_truth]
        if not (new_val and is_stored):
            listed_names = set(selection) if isinstance(selection, list) else set()
            new_val = select_val_samples(train, listed_names, stored.train, stored.val)
        train = _move_to_held_out(new_val, train, val)
        if new_val:
            notes.append(f"There are no val labels, so {len(new_val)} labeled images serve as val.")
        train = _drop_related_sparse(train, new_val, notes)
        train = drop_duplicates(train, [new_val], "training", notes, exempt_names)

    annotated = [sample for sample in train if sample.ground_truth]
    labeled = [] if problems else select_labeled(annotated, selection, dataset.selects_in_order)
    selected = {sample.name for sample in labeled}
    split = Split(
        dataset,
        resolution,
        decoded,
        labeled,
        unselected=[sample.drop_ground_truth() for sample in train if sample.name not in selected],
        val=select_scored_samples(val),
        test=select_scored_samples(test),
        held_out=[val, test],
        problems=problems,
        notes=notes,
        is_stored=is_stored,
        unedited_suggestions=sorted(
            sample.ground_truth.digests[0] for sample in unedited if sample.ground_truth
        ),
    )
    notes += _describe_untrained_classes(split) + _describe_test_duplicates(split)
    return split


def _describe_untrained_classes(split: Split) -> list[str]:
    """Return a note on the classes that occur only in masks that are not trained on."""
    names = split.dataset.classes.names
    if not split.labeled:
        return []
    is_trained, is_present = (
        np.any([s.ground_truth.find_classes() for s in samples if s.ground_truth], axis=0)
        for samples in (split.labeled, split.decoded.samples.values())
    )
    is_untrained = is_present & ~is_trained
    if not is_untrained.any():
        return []
    missing = format_truncated_list([names[index] for index in np.flatnonzero(is_untrained)])
    return [
        f"No training label has {missing}, so the models cannot learn these classes. Label a "
        "training image for each."
    ]


def _describe_test_duplicates(split: Split) -> list[str]:
    duplicates = zip(split.test, find_duplicates(split.test, split.val), strict=True)
    pairs = [
        f"{sample.name} = {split.val[index].name}" for sample, index in duplicates if index >= 0
    ]
    return [
        f"{len(pairs)} test images are duplicates of val images, which select the best model, "
        f"so their scores are optimistic: {format_truncated_list(pairs, 3)}"
    ] * bool(pairs)


def _keep_latest_labels(train: Sequence[Sample]) -> list[Sample]:
    """Return `train` with only the last mask of each image that several --data sources label.

    Sparse labels never replace a mask, and masks that each lack some classes all remain.
    """
    kinds = {sample.name: sample.ground_truth.kind for sample in train if sample.ground_truth}
    relabeled = {s.digest for s in train if s.ground_truth and s.example.source_classes}
    masks = (sample for sample in train if sample.ground_truth and not sample.has_sparse_labels)
    latest = {sample.digest: sample.name for sample in masks if sample.digest in relabeled}

    def is_kept(sample: Sample) -> bool:
        name = latest.get(sample.digest, sample.name)
        return name == sample.name or kinds[name] == kinds.get(sample.name) == PARTIAL_MASK

    return list(filter(is_kept, train))


def _drop_related_sparse(
    train: list[Sample], held_out: Sequence[Sample], notes: list[str]
) -> list[Sample]:
    """Return `train` without the sparsely labeled relatives of masks, which are held out alone."""
    sparse = [sample for sample in train if sample.has_sparse_labels]
    if not (sparse and held_out) or are_labels_sparse(held_out):
        return train
    masks = [sample for sample in train if sample.ground_truth and not sample.has_sparse_labels]
    related = [s.name for s in compress(sparse, find_related_samples(sparse, held_out, masks))]
    if related:
        notes.append(
            f"Skipped {len(related)} images with sparse labels from the same photos or videos as "
            f"val images: {format_truncated_list(related, 3)}"
        )
    related_names = set(related)
    return [sample for sample in train if sample.name not in related_names]


def _move_to_held_out(
    samples: Sequence[Sample], train: Sequence[Sample], held_out: list[Sample]
) -> list[Sample]:
    """Add `samples` to `held_out`, and return `train` without them and their augmentations."""
    held_out += samples
    source_keys = {get_source_key(sample.name) for sample in samples}
    return [sample for sample in train if get_source_key(sample.name) not in source_keys]


def drop_duplicates(
    samples: list[Sample],
    held_out: Sequence[Sequence[Sample]],
    kind: str,
    notes: list[str],
    exempt_names: Collection[str] = (),
) -> list[Sample]:
    """Return `samples` without duplicates of `held_out` images, and list those in `notes`."""
    exempt = set(exempt_names)
    candidates, duplicates = [sample for sample in samples if sample.name not in exempt], {}
    for originals in held_out:
        for sample, index in zip(candidates, find_duplicates(candidates, originals), strict=True):
            if index >= 0:
                duplicates[sample.name] = f"{sample.example.image} = {originals[index].name}"
    if duplicates:
        notes.append(
            f"Skipped {len(duplicates)} {kind} images that are duplicates of val or test images: "
            + format_truncated_list(list(duplicates.values()), 3)
        )
    return [sample for sample in samples if sample.name not in duplicates]


def describe_skipped_files(skipped: Sequence[str]) -> list[str]:
    listing = format_truncated_list(skipped, 50, "\n  ")
    return [f"Skipped {len(skipped)} unreadable unlabeled files:\n  {listing}"] if skipped else []
