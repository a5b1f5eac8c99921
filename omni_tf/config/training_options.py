"""The options of the commands that train."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import Suppress, arg

from omni_tf.config.base import (
    BaseOptions,
    Bounds,
    DataOptions,
    Mix,
    Precision,
    RangeFlag,
    Selection,
    SizeFlag,
    ViewOptions,
    format_flag,
    parse_size,
)
from omni_tf.config.settings import (
    BACKBONES,
    DEFAULT_BACKBONES,
    RESNET,
    TRANSFORMER_MODEL,
    VISION_TRANSFORMER,
)
from omni_tf.runtime.messages import UserError, require_extra

if TYPE_CHECKING:
    ModelName = str
    BackboneName = str
else:
    ModelName, BackboneName = Literal[*DEFAULT_BACKBONES], Literal[*BACKBONES]

PYTHON_ONLY_FIELDS = ("own_model", "loss", "callbacks")
# The subdirectories of a run that are not model directories.
RESERVED_NAMES = ("figures", "predictions", "pseudo_labels")


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(BaseOptions):
    """The network and its input size."""

    recipe: Literal["default", "thesis", "poster", "fast"] | None = None
    """A named set of defaults for the other flags. An explicit flag overrides its default."""
    model: ModelName | None = None
    """The network. With a backbone, it starts from pretrained weights."""
    backbone: BackboneName | None = None
    """The encoder. Unset: resnet50 for deeplabv3plus, small for dinov2, else resnet18 or none."""
    frozen: bool | None = None
    """Freeze the DINOv2 encoder, and train only a head on its cached features."""
    weights: Annotated[str | Path | None, arg(metavar="DIR")] = None
    """The directory of the encoder's model.safetensors. Unset: download it from Hugging Face."""
    width: Annotated[int | None, Bounds(1, 256)] = None
    """The U-Net's first filter count. Unset: 64, or less for the demo and on a CPU."""
    size: SizeFlag = None
    """The working resolution. Unset: derived from the images and their masks."""
    crop: SizeFlag = None
    """Train on crops and predict in tiles of this size. Images are resized only with --size."""
    own_model: Suppress[Any] = None
    """From Python, a custom Keras model. Pass it as `model`."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(BaseOptions):
    """The training length, the batch size and the optimizer."""

    steps: Annotated[int | None, Bounds(1, 10**8)] = None
    """The number of training steps. Unset: it grows with the number of labeled images."""
    epochs: Annotated[float | None, Bounds(1e-3, 10**6)] = None
    """The number of passes over the labeled images, instead of --steps."""
    batch_size: Annotated[int | None, Bounds(1, 4096)] = None
    """The number of images per step. Unset: 16, or fewer to fit the device."""
    seed: Annotated[int | None, Bounds(0, 2**63)] = None
    """With the model's name, it determines the initial weights and the batches. Unset: 0."""
    optimizer: Literal["adam", "sgd"] | None = None
    """SGD has Nesterov momentum 0.9, and clips gradients at norm 5."""
    learning_rate: Annotated[float | None, Bounds(1e-12, math.inf)] = None
    """The peak learning rate."""
    encoder_rate: Annotated[float | None, Bounds(0, 100)] = None
    """A factor on the learning rate of pretrained weights."""
    schedule: Literal["cosine", "constant"] | None = None
    """The learning rate schedule."""
    weight_decay: Annotated[float | None, Bounds(0, 10)] = None
    """Decoupled weight decay on the kernels."""
    ema: Annotated[float | None, Bounds(0, 0.99999)] = None
    """Validate and save a moving average of the weights with this decay; 0 disables it."""
    precision: Precision | None = None
    """The numeric precision of training and pseudo-labeling. Unset: the fastest on the device."""


@dataclass(frozen=True, kw_only=True)
class LossOptions(BaseOptions):
    """The loss on masks."""

    alpha: Annotated[float | None, Bounds(0, 100)] = None
    """The Tversky weight of false negatives; a higher value raises recall."""
    beta: Annotated[float | None, Bounds(0, 100)] = None
    """The Tversky weight of false positives; a higher value raises precision."""
    tversky: Literal["per-class", "pooled", "none"] | None = None
    """Compute the Tversky index per class, or pooled over all classes as in the thesis."""
    cross_entropy: Annotated[float | None, Bounds(0, 100)] = None
    """The weight of the cross-entropy term that is added to the Tversky loss."""
    loss: Suppress[Any] = None
    """From Python, a Keras loss or a function of one-hot labels and probabilities."""


@dataclass(frozen=True, kw_only=True)
class AugmentationOptions(BaseOptions):
    """The random transformations of training images."""

    zoom: Annotated[RangeFlag, Bounds(0.1, 10)] = None
    """The range of the random zoom in training."""
    flip: bool | None = None
    """Flip images horizontally in training and views. Disable it for left and right classes."""
    rotation: Annotated[float | None, Bounds(0, 180)] = None
    """The maximum random rotation in training, in degrees."""
    jitter: Annotated[RangeFlag, Bounds(0, 10)] = None
    """The range of the four color factors in training; 1 1 disables jitter."""
    mix_labeled: Mix | None = None
    """Mix pairs of labeled images with a CowMask or a CutMix box."""


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(
    AugmentationOptions, LossOptions, OptimizerOptions, NetworkOptions, DataOptions
):
    """Overwriting and logging."""

    overwrite: bool = False
    """Replace an existing model of the same name, or the run if its data differs."""
    tensorboard: bool = False
    """Also write the history as TensorBoard logs, in each model's directory."""
    callbacks: Suppress[Any] = None
    """From Python, a list of Keras callbacks. An epoch lasts from one validation to the next."""

    @property
    def selects_non_transformer(self) -> bool:
        """Return whether the options select a network other than a vision transformer."""
        is_other_model = self.model not in (None, TRANSFORMER_MODEL) or self.own_model
        return bool(is_other_model or self.width or self._backbone_family == RESNET)

    @property
    def _backbone_family(self) -> str | None:
        return BACKBONES[self.backbone].family if self.backbone else None

    @property
    def selects_non_pyramid(self) -> bool:
        """Return whether the options select a network other than that of the recipe `fast`."""
        is_other_model = self.model not in (None, "pyramid") or self.own_model
        return bool(is_other_model or self.width or self._backbone_family == VISION_TRANSFORMER)

    def validate_fields(self) -> None:
        super().validate_fields()
        if self.tensorboard:
            require_extra("tensorboard", "--tensorboard", "tensorboard")
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both set the training length; use only one.")
        if self.frozen and (self.selects_non_transformer or self.recipe not in (None, "default")):
            raise UserError(
                "--frozen requires --model dinov2 and the default recipe. Omit --frozen, or the "
                "flag that selects another network or recipe."
            )
        if self.recipe == "fast" and self.selects_non_pyramid:
            raise UserError("--recipe fast requires --model pyramid, for which it is tuned.")
        for field in ("backbone", "width", "weights") if self.own_model else ():
            if getattr(self, field):
                raise UserError(f"{format_flag(field)} has no effect on a custom model.")
        if self.alpha == self.beta == 0:
            raise UserError("--alpha and --beta are both 0, so the Tversky loss would always be 0.")
        for field in ("size", "crop"):
            if getattr(self, field) is not None:
                parse_size(getattr(self, field), format_flag(field))


@dataclass(frozen=True, kw_only=True)
class NamingOptions(TrainingOptions):
    """The name of the new model."""

    name: str | None = None
    """The model's name in the run. Unset: teacher, teacher2, student1, ..."""

    def validate_fields(self) -> None:
        super().validate_fields()
        if self.name is not None and (
            not re.fullmatch(r"\w[\w-]{0,63}", self.name) or self.name in RESERVED_NAMES
        ):
            raise UserError(
                "--name takes up to 64 letters, digits, - and _, and not "
                f"{' or '.join(RESERVED_NAMES)}; got {self.name!r}."
            )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(NamingOptions):
    """Train a teacher on the labeled images."""


@dataclass(frozen=True, kw_only=True)
class StudentOptions(ViewOptions, TrainingOptions):
    """How a student uses the unlabeled images."""

    from_teacher: bool | None = None
    """Start the student, and its control, from the weights of the first teacher."""
    pool: Annotated[int | None, Bounds(1, 10**9)] = None
    """Use at most this many unlabeled images, evenly spaced. Unset: all, or a subset if frozen."""
    keep: Annotated[int | Literal["all"] | None, arg(metavar="N|all")] = None
    """The number of pseudo-labeled images to train on. Unset: all (thesis recipe: 70%)."""
    select: Selection | None = None
    """Keep the images that vary least across views or across teachers, or a random subset."""
    unlabeled_share: Annotated[float | None, Bounds(0.01, 0.99)] = None
    """The fraction of unlabeled images in a batch."""
    labeled_tail: Annotated[float | None, Bounds(0, 0.99)] = None
    """The fraction of the steps, at the end, that the student takes on the labels alone."""
    pseudo_labels: Literal["stored", "online", "both"] | None = None
    """The source of pseudo-labels. `stored`: the teachers, once. `online`: the student's moving
    average, at each step. `both`: online where it is confident, else stored."""
    pseudo_loss: Literal["same", "cross-entropy", "symmetric"] | None = None
    """The loss on pseudo-labels. `same` treats them like labels; the others add a term for them."""
    mix: Mix | None = None
    """Mix pairs of unlabeled images with a CowMask or a CutMix box."""
    strong: bool | None = None
    """Augment the student's unlabeled images with strong jitter, grayscale and blur."""
    weighting: bool | None = None
    """Weight each pseudo-label by the probability that the student assigns to it."""
    drop: Annotated[float | None, Bounds(0, 0.99)] = None
    """Ignore the least confident fraction of each class's stored pseudo-labels."""
    band: Annotated[RangeFlag, Bounds(0, 1)] = None
    """Keep only stored pseudo-labels whose confidence lies in this range."""
    temperature: Annotated[float | None, Bounds(0, 20)] = None
    """Train on soft labels at this temperature; 0 gives hard labels."""
    threshold: Annotated[float | None, Bounds(0, 1)] = None
    """The minimum confidence of an online pseudo-label."""
    partial_masks: Annotated[str | Path | None, arg(metavar="DIR")] = None
    """Coarse or partial masks of unlabeled images. Their known pixels override the teacher."""
    rounds: Annotated[int, Bounds(1, 100)] = 1
    """The number of consecutive students, each the teacher of the next."""
    seeds: Annotated[int | None, Bounds(1, 100)] = None
    """The number of seeds for each student and control, so that the verdict covers their spread."""
    beam: Annotated[str | None, arg(metavar="OPTIONS")] = None
    """Pseudo-label with Apache Beam, using these options: --beam="--runner=FlinkRunner"."""

    @property
    def has_fixed_pool(self) -> bool:
        """Return whether the options fix the pool size, so that the schedule must not change it."""
        return bool(self.pool or self.keep or self.select or self.partial_masks)

    @property
    def has_several_teachers(self) -> bool:
        return self.rounds > 1 or len(getattr(self, "teachers", ())) > 1

    def validate_fields(self) -> None:
        super().validate_fields()
        if isinstance(self.keep, int) and self.keep < 1:
            raise UserError(f"--keep takes a count of 1 or more, or `all`; got {self.keep}.")
        if self.select and self.keep and (self.select == "none") != (self.keep == "all"):
            raise UserError(f"--select {self.select} contradicts --keep {self.keep}; omit one.")
        if self.beam is not None:
            require_extra("beam", "--beam", "apache_beam")


@dataclass(frozen=True, kw_only=True)
class DistillOptions(StudentOptions, NamingOptions):
    """Pseudo-label the unlabeled images and train a student on them and the labeled ones."""

    teachers: Sequence[str] = ()
    """The models whose predictions are averaged. Unset: the teacher that is best on val."""
    control: bool = False
    """Also train a control: the student's steps on labeled images alone, as a baseline."""

    def validate_fields(self) -> None:
        super().validate_fields()
        if len(set(self.teachers)) < len(self.teachers):
            raise UserError("--teachers names a model twice.")
        if self.select == "epistemic" and (len(self.teachers) < 2 or self.rounds > 1):
            raise UserError(
                "--select epistemic compares teachers: it needs two or more --teachers, "
                "and one round, since later rounds have a single teacher."
            )


@dataclass(frozen=True, kw_only=True)
class RunOptions(StudentOptions):
    """Check the data, train a teacher, a student and its control, and write the report.

    It trains heads on a frozen DINOv2, unless flags select a network or a recipe. The flags of
    `train` configure the teacher, and the student inherits its settings.
    """

    minutes: Annotated[float | None, Bounds(0.1, 10**5)] = None
    """The time budget of the run. Unset: a fixed schedule, whatever the machine's speed."""
    fast: bool = False
    """Also distill a small, fast network, named `fast`."""
    folds: Annotated[int | None, Bounds(0, 100)] = None
    """The number of cross-validation folds, or 0. Unset: 4 if frozen and val is too small."""
    student_steps: Annotated[int | None, Bounds(1, 10**8)] = None
    """The steps of the student and of its control. Unset: derived from the teacher's."""
    control: bool = True
    """Also train a control on labeled images alone, to measure the gain from unlabeled images."""
    tta: bool = False
    """Also score each model averaged over its recipe's views."""

    @property
    def has_fixed_steps(self) -> bool:
        return bool(self.steps or self.epochs or self.student_steps)

    def validate_fields(self) -> None:
        super().validate_fields()
        if self.folds == 1:
            raise UserError("--folds takes 2 or more, or 0 to disable cross-validation; got 1.")
        if self.minutes and self.has_fixed_steps:
            raise UserError(
                "--minutes sets the number of steps. Omit it, or omit --steps, --epochs and "
                "--student-steps."
            )
