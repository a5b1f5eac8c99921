"""The complete settings of one model, as stored in its config.json, and the backbone table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from omni_tf.config.base import Range, Size

SEGMENTATION, POSE = "segmentation", "pose"
OUT_OF_FOLD = "cross-validation"  # used as the split name of out-of-fold scores

PRETRAINED_PREFIX = "encoder_"  # in the path of every pretrained variable, and of no other
RESNET, VISION_TRANSFORMER = "resnet", "vit"  # the encoder families

# Input sides are multiples of this. It is independent of an encoder's patch size, which divides it.
SIZE_MULTIPLE = 16
CUSTOM_MODEL = "own"  # the `model` value of a user-defined network
TRANSFORMER_MODEL = "dinov2"  # the `model` value of a head on a vision transformer
FAST = "fast"  # the recipe of the small network
FAST_CROP_SIDE = 128
JOINT_HEAD = "joints"  # the pose head, which reads the features of full images and no pixels
STEPS_PER_COPY = 5  # a head on crops gets one augmented copy for this many steps
SPARSE_IMAGES_PER_MASK = 5  # images with scribbles, clicks or boxes that get the work of one mask
MAX_POSE_COPIES = 500  # the pose head gets one for each step, up to this many


class Plan(NamedTuple):
    """The default amount of work for a segmentation head on a frozen encoder."""

    pixels: int  # of the working resolution
    max_copies: int  # augmented copies of the labeled images, which stay in memory
    crop_side: int  # of the crops in a batch
    student_step_factor: float = 1  # on the recipe's steps of the first student
    max_step_factor: float = 1  # up to which all steps grow with the labeled images
    pool_factor: float = 1  # on the task's default unlabeled image count


# The light plans are for a CPU in float32, on which the encoder and each step take twice as long.
# Scenes of many classes have small objects, so they get more patches for fewer unlabeled images.
# The basic plan is that of all other models, and of heads whose config.json names no plan. Its
# copies are not mosaics, and its student has no labeled tail and keeps outliers.
BASIC_PLAN, FULL_PLAN, LIGHT_PLAN, LIGHT_SCENE_PLAN = "basic", "full", "light", "light-scenes"
MIN_SCENE_CLASSES = 5
PLANS = {
    BASIC_PLAN: Plan(512 * 512, 160, 128),
    FULL_PLAN: Plan(512 * 512, 160, 128),
    LIGHT_PLAN: Plan(384 * 384, 64, 96, student_step_factor=0.4, max_step_factor=2),
    LIGHT_SCENE_PLAN: Plan(
        448 * 448, 64, 96, student_step_factor=0.5, max_step_factor=2, pool_factor=0.5
    ),
}


class Metric(NamedTuple):
    """The names of a task's primary score."""

    key: str  # in metrics.json
    title: str
    per_class_key: str  # the key of its values by class or joint
    item_name: str
    item_plural: str

    @property
    def val_key(self) -> str:
        """Return the score's column in history.csv."""
        return f"val_{self.key}"

    def for_labels(self, is_sparse: bool) -> "Metric":
        """Return the metric with a title that tells a score on sparse labels from one on masks."""
        return self._replace(title="sparse-label IoU") if is_sparse else self


METRICS = {
    SEGMENTATION: Metric("miou", "mIoU", "iou", "class", "classes"),
    POSE: Metric("pck", "PCK", "pck_per_joint", "joint", "joints"),
}


class Backbone(NamedTuple):
    """A pretrained encoder as plain data, so that resolving a config needs no Keras."""

    family: str  # a key of `models.encoders.catalog.ENCODERS`
    shape: Mapping[str, Any]  # the constructor arguments of the family's encoder
    repo: str  # on Hugging Face
    activations: int  # values retained during a training step, per input pixel
    revision: str | None = None  # a commit of `repo`; None is the latest
    attention_heads: int = 0  # summed over all blocks
    patch_size: int = 16  # must equal the encoder's


def _build_resnet_backbone(layers: int, depths: tuple[int, ...], activations: int) -> Backbone:
    shape = {"depths": depths, "bottleneck": layers >= 50}
    return Backbone(RESNET, shape, f"timm/resnet{layers}.a1_in1k", activations)


BACKBONES = {
    "resnet18": _build_resnet_backbone(18, (2, 2, 2, 2), 500),
    "resnet50": _build_resnet_backbone(50, (3, 4, 6, 3), 1200),
    "resnet101": _build_resnet_backbone(101, (3, 4, 23, 3), 1700),
    "small": Backbone(
        VISION_TRANSFORMER,
        {"width": 384, "heads": 6},
        "facebook/dinov2-small",
        700,
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        attention_heads=12 * 6,
    ),
    "base": Backbone(
        VISION_TRANSFORMER,
        {"width": 768, "heads": 12},
        "facebook/dinov2-base",
        1300,
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        attention_heads=12 * 12,
    ),
}

# The default backbone of each --model value; a model accepts any backbone of the same family.
# None marks a network that only trains from scratch. The U-Net trains either way.
DEFAULT_BACKBONES: dict[str, str | None] = {
    "unet": "resnet18",
    "deeplabv3plus": "resnet50",
    TRANSFORMER_MODEL: "small",
    "pyramid": "resnet18",
}


def compute_input_size(size: Size | None) -> Size:
    """Return `size` rounded up to multiples of SIZE_MULTIPLE."""
    height, width = (-(-side // SIZE_MULTIPLE) * SIZE_MULTIPLE for side in size or ())
    return height, width


@dataclass(frozen=True)
class Levels:
    """The mapping from the stored values of a run's images to the networks' 8-bit RGB input."""

    bands: tuple[int, ...] = ()  # the values of --bands, starting at 1
    ranges: tuple[Range, ...] = ()  # (black, white), shared or per band; empty for 8-bit images
    count: int = 0  # the band count of the training images; 0 for ordinary RGB or gray images

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Levels | None":
        if stored is None:
            return None
        return cls(tuple(stored["bands"]), tuple(map(tuple, stored["ranges"])), stored["count"])


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The hyperparameters of supervised training, stored as `settings` in config.json."""

    task: str
    recipe: str
    model: str
    backbone: str | None
    head: str | None = None  # None: the model's default head
    network: str | None = None  # a digest of a user-defined model
    frozen: bool = False  # only the head trains, on cached features
    weights: str | None  # a local directory to use instead of Hugging Face
    width: int | None  # of the U-Net
    size: Size | None  # None: each image's original size, which requires `crop`
    crop: Size | None
    resize: str  # the Pillow filter that resizes images to `size`
    levels: Levels | None = None  # None: images are converted to RGB by Pillow
    # A key of PLANS. It is not in the repr, from which the keys of stored schedules derive.
    plan: str = field(default=BASIC_PLAN, repr=False)
    steps: int
    batch_size: int
    seed: int
    alpha: float = 0.5  # alpha, beta, tversky and cross_entropy define the segmentation loss
    beta: float = 0.5
    tversky: str = "none"
    cross_entropy: float = 0.0
    loss: str | None = None  # the ID of a user-defined loss, which replaces the built-in one
    optimizer: str = "adam"
    learning_rate: float
    encoder_rate: float = 1.0  # a factor on the learning rate of pretrained weights
    schedule: str
    weight_decay: float
    ema: float = 0.0
    zoom: Range
    flip: bool = True
    rotation: float = 0.0
    jitter: Range
    mix_labeled: str = "none"
    precision: str | None = None  # None: the device's default, so that any device can resume

    @property
    def metric(self) -> Metric:
        return METRICS[self.task]

    @property
    def weights_directory(self) -> Path | None:
        return Path(self.weights) if self.weights else None

    @property
    def input_size(self) -> Size:
        """Return the network's input size: `crop` or `size`, padded to SIZE_MULTIPLE."""
        return compute_input_size(self.crop or self.size)

    @property
    def uses_training_crops(self) -> bool:
        """Return whether steps train on small crops, which is faster than on full images."""
        return (self.frozen and self.head != JOINT_HEAD) or self.recipe == FAST

    @property
    def has_tuned_plan(self) -> bool:
        return self.plan != BASIC_PLAN

    @property
    def trained_shape(self) -> Size:
        """Return the shape of an image in a training batch."""
        crop_side = PLANS[self.plan].crop_side if self.frozen else FAST_CROP_SIDE
        limit = crop_side if self.uses_training_crops else max(self.input_size)
        return min(self.input_size[0], limit), min(self.input_size[1], limit)

    @property
    def augmented_copies(self) -> int:
        """Return the number of precomputed augmented images; 0 unless the encoder is frozen."""
        if not self.frozen:
            return 0
        if self.head == JOINT_HEAD:
            return min(self.steps, MAX_POSE_COPIES)
        return min(self.steps // STEPS_PER_COPY, PLANS[self.plan].max_copies)

    @property
    def validation_interval(self) -> int:
        """Return the number of steps between validations."""
        # One validation costs as much as a hundred steps of a head or on crops.
        has_cheap_steps = self.frozen or self.uses_training_crops
        steps = -(-self.steps // 3) if has_cheap_steps else self.steps // 10
        return min(max(steps, 50), 1000)

    def count_semi_supervised_steps(self, student: "StudentSettings | None") -> int:
        """Return the number of first steps that have unlabeled images. They end at a validation."""
        if not (student and student.labeled_tail):
            return self.steps if student else 0
        interval = self.validation_interval
        interval_count = max(1, round((1 - student.labeled_tail) * self.steps / interval))
        last_start = (self.steps - 1) // interval * interval  # of the last interval
        return min(interval_count * interval, last_start or self.steps)

    def get_sub_batch_sizes(
        self, student: "StudentSettings | None", step: int = 0
    ) -> tuple[int, int]:
        """Return the numbers of labeled and unlabeled images in the batch of `step`."""
        is_in_tail = (
            student and student.labeled_tail and step >= self.count_semi_supervised_steps(student)
        )
        unlabeled = student.count_unlabeled(self.batch_size) if student and not is_in_tail else 0
        return self.batch_size - unlabeled, unlabeled


@dataclass(frozen=True, kw_only=True)
class StudentSettings:
    """How a student uses the unlabeled images. The defaults are those of the thesis."""

    unlabeled_share: float = 6 / 16
    pseudo_labels: str = "stored"
    pseudo_loss: str = "same"
    mix: str = "none"
    strong: bool = False
    weighting: bool = False
    drop: float = 0.0
    band: Range = (0.0, 1.0)
    temperature: float = 0.0
    threshold: float = 0.95
    labeled_tail: float = field(default=0.0, repr=False)  # not in the repr, as `Settings.plan`

    @property
    def reads_store(self) -> bool:
        return self.pseudo_labels != "online"

    @property
    def is_online(self) -> bool:
        return self.pseudo_labels != "stored"

    @property
    def filters_labels(self) -> bool:
        return self.drop > 0 or self.band != (0, 1)

    def count_unlabeled(self, batch_size: int) -> int:
        return min(max(1, round(self.unlabeled_share * batch_size)), batch_size - 1)


@dataclass(frozen=True)
class Views:
    """The test-time augmentations of an image, whose predictions are averaged."""

    count: int = 1
    scales: tuple[float, ...] = (1.0,)  # each applies to `per_scale` consecutive views
    jitter: Range = (1.0, 1.0)
    random_flips: bool = False  # otherwise every second view is flipped
    flips: bool = True

    @property
    def per_scale(self) -> int:
        return 2 if self.flips else 1
