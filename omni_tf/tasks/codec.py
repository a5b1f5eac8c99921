"""A task's tensor operations: from labels to targets, and from network outputs back to labels.

A network's outputs have shape (N, H, W, classes): class logits, or joint heatmaps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import keras

from omni_tf.config import Size
from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets.augmentation import Window
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.samples import Prediction, PseudoLabel, Sample
from omni_tf.datasets.tiles import Tile
from omni_tf.runtime.backend import Tensor

Network = Callable[[Tensor], Tensor]  # from images of `input_size` to logits or heatmaps


class Targets(NamedTuple):
    """Training targets. All fields broadcast to the outputs, so one mask mixes them all."""

    values: Tensor  # class probabilities or allowed classes, all 0 where unlabeled; or heatmaps
    weights: Tensor  # 0 where filtered out or not annotated
    valid_mask: Tensor  # 0 on padding


class TileResult(NamedTuple):
    """The predictor's outputs for one tile."""

    tile: Tile
    outputs: dict[str, Any]  # for the whole batch
    batch_index: int  # the tile's index in that batch


class Assembler(ABC):
    """Combines the results of an image's tiles into a prediction or a pseudo-label."""

    # How the device decodes a prediction. None keeps the averaged outputs on the device.
    DECODING: ClassVar[str | None]

    def __init__(self, classes: ClassTable, input_size: Size) -> None:
        self.classes, self.input_size = classes, input_size

    @abstractmethod
    def build_pseudo_label(
        self, sample: Sample, results: Iterable[TileResult], soft: bool
    ) -> PseudoLabel: ...

    @abstractmethod
    def build_prediction(
        self, sample: Sample, results: Iterable[TileResult], confidence: bool, min_area: int
    ) -> Prediction: ...


class Codec(ABC):
    """The targets, loss and decoding of a task."""

    assembler_class: ClassVar[type[Assembler]]
    stride: ClassVar[int] = 1  # input pixels per output row and column
    # Whether the online teacher labels the unwarped image, and its labels are warped afterwards.
    labels_unaugmented_image: ClassVar[bool] = False
    custom_loss: Any = None  # a user-defined replacement for the supervised loss

    def __init__(self, classes: ClassTable, settings: Settings) -> None:
        self.classes, self.settings = classes, settings

    def subsample_pixels(self, channels: Tensor) -> Tensor:
        """Return the pixels of a batch's labels or outputs that enter the loss."""
        return channels

    @abstractmethod
    def warp_labels(self, labels: Tensor, window: Window) -> Tensor:
        """Return the ground-truth `labels` transformed by `window`."""

    @abstractmethod
    def build_targets(
        self, labels: Tensor, window: Window | None, label_sets: Tensor | None = None
    ) -> Targets:
        """Return the targets for the ground-truth `labels`, transformed by `window`.

        `label_sets` has each image's table of allowed classes, if `labels` are codes into those.
        """

    @abstractmethod
    def build_pseudo_targets(
        self,
        stored_labels: Tensor,
        window: Window | None,
        student: StudentSettings,
        teacher_outputs: Tensor | None,
        student_outputs: Tensor | None,
        label_sets: Tensor | None = None,
    ) -> tuple[Targets, Tensor]:
        """Return the targets, and the (predicted, kept) label counts per class.

        `teacher_outputs` are the online teacher's for the weak view or the unwarped image, and
        `student_outputs` are the student's for the unmixed view.
        """

    @abstractmethod
    def compute_loss(
        self,
        outputs: Tensor,
        targets: Targets,
        pseudo_targets: Targets | None,
        student: StudentSettings | None,
        has_label_sets: bool = False,
    ) -> Tensor:
        """Return the loss. `outputs` has the labeled images first, then the unlabeled ones."""

    @abstractmethod
    def compute_metric_counts(self, labels: Tensor, outputs: Tensor) -> Tensor:
        """Return (numerators, denominators) to sum over a split; their mean ratio is the score."""

    @abstractmethod
    def apply_activation(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` to values that can be averaged over views and models."""

    @abstractmethod
    def undo_flip(self, flips: Tensor, outputs: Tensor) -> Tensor:
        """Return `outputs` in the original orientation, for the images where `flips` is true."""

    @abstractmethod
    def decode_labels(self, values: Tensor, valid_mask: Tensor, soft: bool = False) -> Tensor:
        """Convert the activated outputs `values` to labels with confidences."""

    @abstractmethod
    def compute_export_outputs(
        self, network: Network, pixels: Tensor, size: Tensor, working_size: Tensor
    ) -> dict[str, Tensor]:
        """Return an export's outputs for an image of `size`, at `working_size` within `pixels`."""

    def adapt_network(self, network: keras.Model) -> keras.Model:
        """Return `network`, which ends in a softmax, with the output layer of this task."""
        return network
