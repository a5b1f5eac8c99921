"""Load the unlabeled images of a split, excluding those that leak its held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

from omni_tf.datasets.annotations import Annotation
from omni_tf.datasets.dataset import Dataset, Example, list_unlabeled_examples
from omni_tf.datasets.duplicates import find_duplicates
from omni_tf.datasets.groups import find_related_samples
from omni_tf.datasets.loading import DecodedExamples, build_annotation, decode_examples
from omni_tf.datasets.samples import GroundTruth, Sample
from omni_tf.datasets.split import Split, describe_skipped_files, drop_duplicates, select_evenly
from omni_tf.runtime.messages import UserError, format_truncated_list


@dataclass(frozen=True)
class UnlabeledPool:
    samples: Sequence[Sample]
    max_count: int | None  # the requested size of the subset, if that omitted any image
    omitted_count: int
    undecoded_count: int  # of the omitted images, those that were never opened
    decoded: DecodedExamples  # the images that are not part of the split's `decoded`
    notes: Sequence[str]
    annotations: Mapping[str, GroundTruth]  # by name: what restricts a sample's pseudo-labels

    @property
    def unlabeled_samples(self) -> list[Sample]:
        """Return `samples` without the labeled ones, which are there for their unknown pixels."""
        return [sample for sample in self.samples if not sample.ground_truth]

    @property
    def available_count(self) -> int:
        return len(self.unlabeled_samples) + self.omitted_count

    def exclude_fold(self, fold: Split) -> "UnlabeledPool":
        """Return the pool without duplicates and relatives of the images that `fold` scores."""
        is_excluded = find_duplicates(self.samples, fold.test) >= 0
        is_excluded |= find_related_samples(self.samples, fold.test, fold.labeled)
        if self.samples and is_excluded.all():
            names = format_truncated_list([sample.name for sample in fold.test], 3)
            raise UserError(
                f"All unlabeled images come from the same photos or videos as one fold ({names}), "
                "so it has none to train on. Add unlabeled images of other scenes, or use "
                "--folds 0."
            )
        return replace(self, samples=list(compress(self.samples, ~is_excluded)))


def load_unlabeled_pool(
    split: Split, directories: Sequence[str] = (), max_count: int | None = None
) -> UnlabeledPool:
    """Return each usable unlabeled image once. With `max_count`, only a subset is decoded."""
    examples = _list_examples(split.dataset, directories)
    subset = select_evenly([*split.unselected, *examples], max_count)
    omitted_count = len(split.unselected) + len(examples) - len(subset)
    unselected = [item for item in subset if isinstance(item, Sample)]
    selected = [item for item in subset if isinstance(item, Example)]
    classes = split.dataset.classes
    decoded = decode_examples(selected, classes, split.resolution, allow_streaming=True)
    notes = describe_skipped_files(decoded.skipped)

    additional = drop_duplicates(decoded.get_samples(selected), split.held_out, "unlabeled", notes)
    candidates = unselected + additional
    tagged = [sample for sample in candidates if sample.example.weak_labels.tags]
    first_by_digest = {s.digest: s for s in reversed(split.labeled + tagged + candidates)}
    unique = [sample for sample in candidates if first_by_digest[sample.digest] is sample]
    training_samples = split.labeled + candidates
    if duplicates := [s for s in training_samples if first_by_digest[s.digest] is not s]:
        original = first_by_digest[duplicates[0].digest]
        notes.append(
            f"Found {len(duplicates)} duplicate training images, such as "
            f"{duplicates[0].example.image} (same content as {original.example.image})."
        )

    is_related = find_related_samples(unique, [*chain(*split.held_out)], split.labeled)
    if related := [str(sample.example.image) for sample in compress(unique, is_related)]:
        notes.append(
            f"Skipped {len(related)} unlabeled images from the same photos or videos as val or "
            f"test images: {format_truncated_list(related, 3)}"
        )
    samples = list(compress(unique, ~is_related))
    annotations: dict[str, GroundTruth] = {
        sample.name: build_annotation(sample.example, sample.cache_entry, None, classes)
        for sample in samples
        if sample.example.weak_labels.tags
    }
    incomplete = [s for s in split.labeled if isinstance(s.ground_truth, Annotation)]
    is_truncated = omitted_count or len(incomplete) > (max_count or len(incomplete))
    incomplete = select_evenly(incomplete, max_count)
    annotations |= {s.name: s.ground_truth for s in incomplete if s.ground_truth}
    return UnlabeledPool(
        samples=samples + incomplete,
        annotations=annotations,
        max_count=max_count if is_truncated else None,
        omitted_count=omitted_count,
        undecoded_count=len(examples) - len(selected),
        decoded=decoded,
        notes=notes,
    )


def _list_examples(dataset: Dataset, directories: Sequence[str]) -> list[Example]:
    """Return the data set's unlabeled examples, followed by the new images in `directories`."""
    known_paths = {str(example.image) for example in dataset.train + dataset.unlabeled}
    known_paths |= {str(example.mask) for example in dataset.labeled_examples}
    known_paths |= {str(e.source_image) for e in dataset.examples if e.source_image}
    examples = list(dataset.unlabeled)
    for index, directory in enumerate(map(Path, directories), 1):
        found = list_unlabeled_examples(directory, f"extra{index}") if directory.is_dir() else []
        if not found:
            raise UserError(
                f"--unlabeled {directory} is not a directory with images. Give another one; a "
                "bare --unlabeled clears the run's stored directories."
            )
        examples += [example for example in found if str(example.image) not in known_paths]
    return examples
