"""A command's resolved data options, the split that they yield, and its record."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from omni_tf.config import Size
from omni_tf.config.resolution.sizes import Geometry
from omni_tf.config.settings import Levels
from omni_tf.datasets.dataset import Dataset, Example
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.holdout import assign_folds
from omni_tf.datasets.name_lookup import LabeledSelection
from omni_tf.datasets.readers.catalog import SourceOptions
from omni_tf.datasets.readers.demo.directories import DEMOS
from omni_tf.datasets.samples import are_labels_sparse
from omni_tf.datasets.split import (
    Split,
    StoredSplit,
    measure_levels,
    sample_image_sizes,
    split_dataset,
)
from omni_tf.datasets.suggested_masks import SuggestedMasks
from omni_tf.runtime.messages import UserError, raise_errors
from omni_tf.storage.data_changes import (
    DataRecord,
    collect_digests,
    compute_content_digests,
    is_split_unchanged,
    match_digests,
    restore_recorded_roles,
)
from omni_tf.storage.data_sources import serialize_variant

GeometryFactory = Callable[[Sequence[Size]], Geometry]  # takes the image sizes


@dataclass(frozen=True)
class DataRequest:
    """The data options of a command, with the run's values for those that are unset."""

    dataset: Dataset
    variant: SourceOptions
    label_selection: LabeledSelection
    unlabeled_directories: list[str]
    # For --from: that run's path (`run`), held-out images (`held`) and selection (`labeled`).
    parent_run: DataRecord | None
    suggested_masks: SuggestedMasks
    bands: tuple[int, ...]
    has_fixed_levels: bool  # otherwise `levels` is unset, and measured on the training images
    levels: Levels | None
    stored_record: DataRecord | None = None  # the run's record, if it has trained on this data
    folds: int | None = None  # the number of cross-validation folds; None keeps the run's

    @property
    def is_demo(self) -> bool:
        return self.dataset.sources[0] in DEMOS

    def build_split(self, resolution: Resolution) -> Split:
        """Return the run's split. If its labels have changed, keep as much of it as possible."""
        if self.stored_record and (split := self._restore_split(self.stored_record, resolution)):
            return split
        record = self.stored_record or {"train": (), "val": (), "folds": ()}
        previous = StoredSplit(record["train"], record["val"], is_outdated=True)
        split = self._split_dataset(
            self.dataset, resolution, self.label_selection, previous, not self.folds
        )
        if self.folds:
            folds = assign_folds(split.labeled, self.folds, record["folds"])
            return replace(split, folds=folds)
        return split

    def measure_and_split(self, choose_geometry: GeometryFactory) -> tuple[Geometry, Split]:
        """Return the geometry that suits the training images, and the split at that geometry.

        Sampling val requires decoded images, so a new split is decoded again if its training
        images need another intensity range or size.
        """

        def measure_geometry(examples: Sequence[Example]) -> Geometry:
            examples = examples or self.dataset.labeled_examples
            levels = self.levels if self.has_fixed_levels else measure_levels(examples, self.bands)
            return choose_geometry(sample_image_sizes(examples))._replace(levels=levels)

        record = self.stored_record
        includes_val = record and record["is_measured_with_val"]
        held_out = record["val"] if record and not includes_val else ()
        geometry = measure_geometry([e for e in self.dataset.train if e.name not in held_out])
        split = self.build_split(Resolution.from_settings(geometry))
        if split.problems or (includes_val and split.is_stored):
            return geometry, split
        if (remeasured := measure_geometry(split.training_examples)) != geometry:
            split = self.reload_at_resolution(split, Resolution.from_settings(remeasured))
        return remeasured, split

    def reload_at_resolution(self, split: Split, resolution: Resolution) -> Split:
        """Return the same split with its images decoded at `resolution`."""
        if split.is_stored:
            return self.build_split(resolution)
        names = StoredSplit({s.name for s in split.labeled}, {s.name for s in split.val})
        decoded = self._split_dataset(
            split.dataset, resolution, self.label_selection, names, not self.folds
        )
        return replace(decoded, notes=split.notes, folds=split.folds, is_stored=False)

    def _split_dataset(
        self,
        dataset: Dataset,
        resolution: Resolution,
        label_selection: LabeledSelection,
        names: StoredSplit,
        should_sample_val: bool,
    ) -> Split:
        held_out = self.parent_run["held"] if self.parent_run else None
        return split_dataset(
            dataset,
            resolution,
            label_selection,
            held_out,
            names,
            self.suggested_masks,
            should_sample_val,
        )

    def _restore_split(self, record: DataRecord, resolution: Resolution) -> Split | None:
        """Return the split in `record`, or None if the data or the options no longer yield it."""
        if any(e.name in record["train"] for e in self.dataset.val + self.dataset.test):
            return None  # no new model may train on what the data now holds out
        folds = record["folds"]
        scored_names = list(record["test"]) if record["is_fold"] else []
        names = StoredSplit({*record["train"], *scored_names}, record["val"])
        is_sampled = record["uses_recorded_roles"] and self.label_selection is not None
        label_selection = list(record["train"]) if is_sampled else self.label_selection
        dataset = restore_recorded_roles(record, self.dataset)
        split = self._split_dataset(
            dataset, resolution, label_selection, names, not (folds or scored_names)
        )
        split = split.build_fold(scored_names) if scored_names else replace(split, folds=folds)
        if not is_split_unchanged(record, split) or self.folds not in (None, len(folds)):
            return None
        return split

    def build_trainable_split(self, resolution: Resolution) -> Split:
        """Return the split, or raise UserError if it cannot be trained on."""
        return self.require_trainable(self.build_split(resolution))

    def require_trainable(self, split: Split) -> Split:
        raise_errors(split.problems)
        if len(split.folds) == 1:
            raise UserError("--folds needs two or more labeled images that are not related.")
        if not split.labeled or not (split.val or split.folds or split.is_fold):
            raise UserError(
                f"{self.dataset.source} leaves {len(split.labeled)} labeled images to train on and "
                f"{len(split.val)} for val. Each needs one or more. {' '.join(split.notes)}"
            )
        return split

    def build_record(self, split: Split) -> DataRecord:
        """Return the value of `data` in run.json."""
        restored = self.stored_record if split.is_stored else None
        sample, levels = (split.val or split.labeled)[0], split.resolution.levels
        has_levels = bool(levels or self.bands)
        return self.dataset.classes.to_json() | {
            # The record overrides the roles that the directory layout implies.
            "uses_recorded_roles": bool(restored and restored["uses_recorded_roles"]),
            # The geometry and the levels were measured before val was held out.
            "is_measured_with_val": bool(restored and restored["is_measured_with_val"]),
            # Unannotated images were read as background without --unannotated.
            "assumes_background": False,
            "sources": self.dataset.sources,
            "patterns": self.dataset.patterns,
            "unannotated": self.variant.unannotated,
            "lines": self.variant.lines,
            "ignores_weak_labels": self.variant.ignores_weak_labels,
            "has_sparse_val": are_labels_sparse(split.val or split.labeled),
            "levels": asdict(replace(levels or Levels(), bands=self.bands)) if has_levels else None,
            "cityscapes": serialize_variant(self.variant) if self.dataset.is_cityscapes else None,
            "labeled": self.label_selection,
            "unlabeled": self.unlabeled_directories,
            "earlier": self.parent_run,
            "sample": {"image": str(sample.example.image), "size": sample.size},
            "folds": split.folds,
            "is_fold": split.is_fold,
            "train": match_digests(split.labeled, self.stored_record),
            "val": match_digests(split.val, self.stored_record),
            "test": collect_digests(split.test),
            "content": compute_content_digests(split.labeled + split.val, self.stored_record),
            "unedited_suggestions": split.unedited_suggestions,
        }
