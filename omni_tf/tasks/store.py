"""Pseudo-labels on disk, in separate files for each image."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.decoding.images import DECODING_ERRORS
from omni_tf.datasets.samples import GroundTruth, Labels, PseudoLabel, Region, Sample
from omni_tf.runtime.file_manifest import FileManifest
from omni_tf.runtime.files import append_suffix


class LabelStore(ABC):
    SUFFIX: str  # of an image's main file
    ALL_SUFFIXES: tuple[str, ...]
    LABELS_CLASS: type[Labels]

    def __init__(self, directory: Path, classes: ClassTable, student: StudentSettings) -> None:
        self.directory, self.classes, self.student = directory, classes, student

    def get_path(self, name: str, suffix: str = "") -> Path:
        return self.directory / append_suffix(name, f".{suffix or self.SUFFIX}")

    def attach_labels(
        self, sample: Sample, keep_table: np.ndarray, partial_mask: GroundTruth | None = None
    ) -> Sample:
        """Return `sample` with its stored pseudo-labels as training labels.

        `keep_table` is a boolean array, indexed by (class, confidence level).
        """
        known = partial_mask.labels if partial_mask else None
        read = partial(self._read_training_labels, sample, keep_table, known)
        labels = self.LABELS_CLASS(read, known.get_label_sets if known else None)
        return replace(sample, ground_truth=partial_mask, labels=labels)

    def has_label(self, name: str) -> bool:
        """Return whether the files of image `name` exist and are intact.

        Writes skip fsync for speed, so a power failure can truncate them.
        """
        try:
            self._verify_files(name)
        except DECODING_ERRORS:
            return False
        return True

    def record_files(self, names: Iterable[str]) -> None:
        """Add the untracked files of `names` to the manifest, to detect later modifications."""
        manifest = FileManifest(self.directory)
        files = (self.get_path(name, suffix) for name in names for suffix in self.ALL_SUFFIXES)
        manifest.record_files(
            file for file in files if not manifest.is_tracked(file) and file.exists()
        )

    @abstractmethod
    def _verify_files(self, name: str) -> None: ...

    @abstractmethod
    def write_label(self, label: PseudoLabel) -> None: ...

    @abstractmethod
    def read_scores(self, name: str) -> dict[str, float]:
        """Return the `PseudoLabel.scores` that were written for image `name`."""

    @abstractmethod
    def read_labels(self, sample: Sample) -> np.ndarray:
        """Return the labels in the format of `Prediction.labels`, possibly downscaled."""

    @abstractmethod
    def compute_histogram(self, sample: Sample) -> np.ndarray:
        """Return the label counts by (class, confidence level).

        Without stored confidences, all labels of a class share one level.
        """

    @abstractmethod
    def _read_training_labels(
        self, sample: Sample, keep_table: np.ndarray, partial_mask: Labels | None, region: Region
    ) -> np.ndarray: ...
