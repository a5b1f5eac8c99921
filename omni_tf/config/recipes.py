"""The recipes: named defaults for the settings that no option specifies."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from omni_tf.config import Range, Selection, Size
from omni_tf.config.settings import (
    FAST,
    JOINT_HEAD,
    POSE,
    RESNET,
    SEGMENTATION,
    TRANSFORMER_MODEL,
    VISION_TRANSFORMER,
    StudentSettings,
    Views,
)
from omni_tf.runtime.messages import UserError

DEFAULT_ENCODER_RATES = {RESNET: 0.3, VISION_TRANSFORMER: 0.02}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    settings: Mapping[str, Any]  # the fields of Settings that depend on neither data nor device
    demo_settings: Mapping[str, Any]  # overrides with which a tiny network learns the demo quickly
    model: str = "unet"
    head: str | None = None
    frozen: bool = False
    unet_backbone: str | None = None
    size: Size | None = None  # None: derived from the image sizes
    # If set, the learning rate of a U-Net without a backbone is this value divided by its width.
    rate_times_width: float = 0.0
    # By encoder family, the factor on the learning rate of pretrained weights.
    encoder_rates: Mapping[str, float] = field(default_factory=DEFAULT_ENCODER_RATES.copy)
    resize: str = "bilinear"
    crop: Size | None = None
    batch_size: int = 16
    cpu_batch_size: int | None = None  # if set, a U-Net without a backbone is also narrower
    teacher_steps: Callable[[int, int], float]  # a function of (labeled count, batch size)
    student_steps: tuple[float, ...]  # by round, as multiples of the steps of its teacher
    student_batch_factor: int = 1  # as a multiple of the first teacher's
    from_teacher: bool = False  # start from the teacher's weights if the architectures match
    student_weights: Range = (0.5, 0.5)  # alpha and beta
    student: StudentSettings
    views: Views
    select: Selection = "none"


THESIS_JITTER = (1.0, 1.2)

THESIS_KEPT_FRACTION = 13_888 / 19_984

ONLINE_EMA = 0.996

FROZEN, FINE_TUNING = "frozen", "fine-tuning"

PAPER_RECIPES = ("thesis", "poster")

RECIPES = {
    # Measured on CamVid's val split: short trainings score far higher at these learning rates than
    # at 1e-3 with full cross-entropy and zoom up to 2. CowMask helps the student but not supervised
    # training, and the poster's weighting and symmetric loss lower the score.
    "default": Recipe(
        settings={
            "tversky": "per-class",
            "cross_entropy": 0.3,
            "learning_rate": 1e-3,
            "schedule": "cosine",
            "weight_decay": 0.01,
            "ema": 0.99,  # at these rates, unaveraged weights are too noisy for model selection
            "zoom": (0.75, 1.5),
            "jitter": (0.7, 1.3),
        },
        demo_settings={"batch_size": 4},
        rate_times_width=0.096,  # 1.5e-3 at width 64, 6e-3 at 16
        cpu_batch_size=8,
        # Fewer images need more passes: 2,200 epochs of 20 images, 175 epochs of 3,000.
        teacher_steps=lambda labeled, batch_size: round(600 * math.sqrt(labeled), -2),
        student_steps=(1,),  # a student barely exceeds the quality of its pseudo-labels
        from_teacher=True,
        student=StudentSettings(mix="cow"),
        views=Views(count=6, scales=(1.0, 0.75, 1.25)),
    ),
    "thesis": Recipe(
        settings={
            "alpha": 0.3,
            "beta": 0.7,
            "tversky": "pooled",
            "cross_entropy": 0.0,
            "learning_rate": 1e-4,
            "schedule": "constant",
            "weight_decay": 0.0,
            "zoom": (1.0, 1.0),
            "jitter": THESIS_JITTER,
        },
        demo_settings={"batch_size": 4},
        resize="nearest",
        # 150 epochs of a few images would be too few steps to learn anything.
        teacher_steps=lambda labeled, batch_size: max(1500, 150 * labeled / batch_size),
        # 150 epochs at 16 labeled images a step, then 300 and 200 epochs at 10.
        student_steps=((300 / 10) / (150 / 16), 200 / 300, 1),
        student_weights=(1.0, 1.0),
        student=StudentSettings(),
        views=Views(count=16, jitter=THESIS_JITTER, random_flips=True),
        select="aleatoric",
    ),
    "poster": Recipe(
        settings={
            "cross_entropy": 1.0,
            "optimizer": "sgd",
            "learning_rate": 1e-3,
            "schedule": "constant",
            "weight_decay": 1e-3,  # decoupled; the poster's 1e-4 passes through momentum 0.9
            "ema": 0.998,
            "zoom": (0.5, 2.0),
            "jitter": (1.0, 1.0),
        },
        demo_settings={"batch_size": 2},
        model="deeplabv3plus",
        encoder_rates={VISION_TRANSFORMER: 0.02},
        crop=(513, 513),
        batch_size=8,
        teacher_steps=lambda labeled, batch_size: 50_000,
        student_steps=(140 / 50, 1),
        student_batch_factor=4,
        student=StudentSettings(
            unlabeled_share=0.75, pseudo_loss="symmetric", mix="cow", weighting=True, drop=0.2
        ),
        views=Views(),
    ),
}

RECIPES[FAST] = replace(
    RECIPES["default"],
    settings={**RECIPES["default"].settings, "learning_rate": 8e-3, "cross_entropy": 0.5},
    demo_settings={"steps": 300},
    model="pyramid",
    encoder_rates={RESNET: 0.6},  # in so few steps, lower rates lose up to 3 mIoU on CamVid's val
    teacher_steps=lambda labeled, batch_size: 3000,
    student=StudentSettings(unlabeled_share=0.75),  # CutMix loses 2 to 3 mIoU on CamVid's val
    views=Views(),
)

_frozen_recipe = replace(
    RECIPES["default"],
    settings={
        **RECIPES["default"].settings,
        "learning_rate": 4e-3,
        "cross_entropy": 0.5,
        "zoom": (0.5, 3.5),  # a dozen images cover few object scales, such as only narrow cracks
    },
    demo_settings={"steps": 300},
    model=TRANSFORMER_MODEL,
    head="detail",
    frozen=True,
    batch_size=12,
    cpu_batch_size=12,
    teacher_steps=lambda labeled, batch_size: 400,
    student_steps=(5, 1),
    student=StudentSettings(unlabeled_share=0.5, pseudo_labels="online", threshold=0.7, mix="cut"),
    views=Views(),
)

# --frozen selects FROZEN, and --no-frozen selects FINE_TUNING for a student of a frozen teacher.
HEAD_RECIPES = {
    FROZEN: _frozen_recipe,
    FINE_TUNING: replace(
        _frozen_recipe,
        settings={**_frozen_recipe.settings, "learning_rate": 1e-3, "zoom": (0.75, 1.5)},
        demo_settings={"steps": 300, "batch_size": 4},
        frozen=False,
        # At 0.02, the features drift faster than the head adapts.
        encoder_rates={VISION_TRANSFORMER: 0.002},
        batch_size=8,
        cpu_batch_size=4,
        teacher_steps=lambda labeled, batch_size: 1200,
        student_steps=(1,),
        student=replace(_frozen_recipe.student, mix="cow"),
    ),
}

POSE_RECIPES = {
    "default": Recipe(
        settings={
            "learning_rate": 2e-3,
            "schedule": "cosine",
            "weight_decay": 0.01,
            "ema": 0.99,
            "zoom": (0.75, 1.25),
            "rotation": 30.0,
            "jitter": (0.7, 1.3),
        },
        demo_settings={"batch_size": 4},
        rate_times_width=0.096,
        unet_backbone="resnet18",
        size=(256, 256),
        cpu_batch_size=8,
        teacher_steps=lambda labeled, batch_size: round(400 * math.sqrt(labeled), -2),
        student_steps=(1,),
        from_teacher=True,
        student=StudentSettings(unlabeled_share=0.5, drop=0.2),
        views=Views(count=6, scales=(1.0, 0.75, 1.25)),
    ),
    # The poster specifies no augmentation or step counts for poses, so these are estimates.
    "poster": Recipe(
        settings={
            "learning_rate": 1e-4,
            "schedule": "constant",
            "weight_decay": 0.0,
            "zoom": (0.75, 1.25),
            "rotation": 30.0,
            "jitter": (1.0, 1.0),
        },
        demo_settings={"batch_size": 4},
        unet_backbone="resnet18",
        encoder_rates={VISION_TRANSFORMER: 0.2},
        size=(256, 256),
        teacher_steps=lambda labeled, batch_size: 20_000,
        student_steps=(1,),
        student=StudentSettings(unlabeled_share=0.5, mix="cow", weighting=True, drop=0.2),
        views=Views(),
    ),
}

POSE_RECIPES[FROZEN] = _frozen_pose_recipe = replace(
    POSE_RECIPES["default"],
    settings={**POSE_RECIPES["default"].settings, "weight_decay": 0.02},
    demo_settings={"steps": 300},
    model=TRANSFORMER_MODEL,
    head=JOINT_HEAD,
    frozen=True,
    batch_size=12,
    cpu_batch_size=12,
    teacher_steps=lambda labeled, batch_size: 600,
    student_steps=(2.5, 1),
    # This threshold keeps nearly all joints. One that dropped a third of them scored lower.
    student=StudentSettings(unlabeled_share=2 / 3, pseudo_labels="online", threshold=0.3),
    views=Views(),
)

POSE_RECIPES[FINE_TUNING] = replace(
    _frozen_pose_recipe,
    # At 1e-3, and 2e-5 in the encoder, PCK first drops 12 points, which a short run barely regains.
    settings={**_frozen_pose_recipe.settings, "learning_rate": 2e-4},
    demo_settings={"steps": 300, "batch_size": 4},
    frozen=False,
    encoder_rates={VISION_TRANSFORMER: 0.015},
    batch_size=16,
    cpu_batch_size=4,
    teacher_steps=lambda labeled, batch_size: 1200,
    student_steps=(1,),
)


class TaskDefaults(NamedTuple):
    """The recipes and default settings of a task."""

    subject: str  # the name of its labels in messages
    recipes: Mapping[str, Recipe]
    demo_size: Size
    frozen_demo_size: Size
    resnet_model: str  # the model for a ResNet --backbone without --model
    pool_sizes: tuple[int, int]  # a head's unlabeled image or tile count on (CPU, GPU)
    unused_options: tuple[str, ...] = ()


TASK_DEFAULTS = {
    SEGMENTATION: TaskDefaults(
        subject="masks",
        recipes=RECIPES | HEAD_RECIPES,
        demo_size=(64, 96),
        frozen_demo_size=(256, 384),
        resnet_model="deeplabv3plus",
        pool_sizes=(400, 1000),
    ),
    POSE: TaskDefaults(
        subject="poses",
        recipes=POSE_RECIPES,
        demo_size=(64, 64),
        frozen_demo_size=(160, 160),
        resnet_model="unet",
        pool_sizes=(1500, 5000),
        unused_options=(
            *("crop", "alpha", "beta", "tversky", "cross_entropy", "loss", "own_model"),
            *("pseudo_loss", "temperature", "partial_masks"),
        ),
    ),
}


def get_recipe(task: str, name: str) -> Recipe:
    subject, recipes, *_ = TASK_DEFAULTS[task]
    if name not in recipes:
        alternatives = " or ".join(other for other in recipes if other not in HEAD_RECIPES)
        raise UserError(f"--recipe {name} does not support {subject}; use --recipe {alternatives}.")
    return recipes[name]
