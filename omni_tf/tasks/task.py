"""The interface between the pipeline and a task.

This module does not import Keras, so that `check` and exports work without it. A task's tensor
operations are in its `Codec`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from omni_tf.config import Size
from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets.classes import ClassTable, Color
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.samples import Prediction, PseudoLabel, Sample
from omni_tf.tasks.store import LabelStore

if TYPE_CHECKING:
    from omni_tf.tasks.codec import Codec

# The minimum numbers of images, and of groups of related images, for comparing two scores.
MIN_COMPARISON_IMAGES, MIN_COMPARISON_GROUPS = 10, 3
ERROR_COLOR: Color = (230, 30, 40)

ExportOutputs = Mapping[str, np.ndarray]  # for one image


class Scorer(ABC):
    """Accumulates the scores of a split, one prediction at a time."""

    by_image: list[np.ndarray]  # per image, (numerators, denominators), for comparing models

    @abstractmethod
    def add_prediction(self, prediction: Prediction) -> None: ...

    @abstractmethod
    def compute_scores(self) -> dict[str, Any]:
        """Return the model's entry in metrics.json."""


class Task(ABC):
    """The codec, label store, scorer, drawing and file formats of a task."""

    class_table: ClassVar[type[ClassTable]]
    unit: ClassVar[str]  # the plural name of the labeled elements
    encoding: ClassVar[str] = ""  # the label encoding, if it is the same for all files
    suffix: ClassVar[str]  # of a prediction's file
    min_agreement: ClassVar[float]  # the fraction of units on which an export must equal Keras
    can_suggest: ClassVar[bool] = False  # whether `suggest` can write its predictions

    def __init__(self, classes: ClassTable) -> None:
        self.classes = classes

    @abstractmethod
    def build_codec(self, settings: Settings) -> "Codec":
        """Return the codec for a model with `settings`."""

    @abstractmethod
    def open_store(self, directory: Path, student: StudentSettings) -> LabelStore: ...

    # Scores

    @abstractmethod
    def build_scorer(self, dataset: Dataset, samples: Sequence[Sample]) -> Scorer: ...

    @abstractmethod
    def evaluate_pseudo_label(
        self, label: PseudoLabel, sample: Sample
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return per unit whether it is correct, whether it is annotated, and its confidence."""

    @abstractmethod
    def build_count_rows(self, counts: np.ndarray) -> list[list[str]]:
        """Return the table of `check`, from each labeled image's `counts`."""

    # Drawing

    @abstractmethod
    def draw_labels(
        self, image: Image.Image, labels: np.ndarray, size: Size, opacity: float
    ) -> Image.Image:
        """Return `image` overlaid with `labels`, whose coordinates refer to `size`."""

    @abstractmethod
    def draw_errors(self, image: Image.Image, prediction: Prediction) -> None: ...

    @abstractmethod
    def build_legend(self, is_overlay: bool) -> list[tuple[str, Color | None]]:
        """Return the (name, color) pairs of `draw_labels`. None is transparent."""

    def build_error_legend(self) -> dict[str, Color]:
        return {"wrong": ERROR_COLOR}

    # Files and exports

    @abstractmethod
    def validate_prediction_options(self, options: object) -> None:
        """Raise UserError for options of `predict` or `evaluate` that would have no effect."""

    @abstractmethod
    def write_prediction(self, labels: np.ndarray, file: Path) -> dict[str, list[int]] | None:
        """Write `labels` to `file`, and return the area and object count by class, if any."""

    @abstractmethod
    def read_predictions(
        self, directory: Path, dataset: Dataset, samples: Sequence[Sample]
    ) -> Iterator[Prediction]:
        """Yield the predictions that `predict`, or another program, has saved in `directory`."""

    @abstractmethod
    def decode_export_outputs(
        self, outputs: ExportOutputs, sample: Sample, size: Size, confidence: bool, min_area: int
    ) -> Prediction:
        """Convert an export's `outputs` for `sample`, resized to `size`, to a prediction."""

    @abstractmethod
    def compute_agreement(
        self, outputs: ExportOutputs, expected: Prediction
    ) -> tuple[np.ndarray, float]:
        """Return per unit whether an export agrees with Keras, and the mean confidence error."""


def compute_image_scores(counts: np.ndarray) -> np.ndarray:
    """Return the score of each image, or NaN if all its denominators are 0."""
    intersection, union = counts[:, 0], counts[:, 1]
    class_counts = (union > 0).sum(1)
    ratio_sums = (intersection / np.maximum(union, 1)).sum(1)
    return ratio_sums / np.where(class_counts, class_counts, np.nan)


def compute_ratios(numerators: np.ndarray, denominators: np.ndarray) -> list[float | None]:
    return [
        float(numerator / denominator) if denominator else None
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]


def average_defined_values(values: Sequence[float | None]) -> float:
    return float(np.mean([value for value in values if value is not None] or [0.0]))
