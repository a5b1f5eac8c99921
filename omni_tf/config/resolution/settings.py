"""The settings of a teacher and of its student. Options that would have no effect are rejected."""

import math
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from typing import Any

from omni_tf.config import Size, StudentOptions, TrainingOptions, format_flag
from omni_tf.config.recipes import HEAD_RECIPES, ONLINE_EMA, TASK_DEFAULTS, Recipe, get_recipe
from omni_tf.config.resolution.network import (
    ARCHITECTURE_FIELDS,
    TrainingContext,
    compute_loss_id,
    resolve_network_settings,
)
from omni_tf.config.resolution.sizes import (
    Geometry,
    build_student_geometry,
    build_teacher_geometry,
    choose_plan,
    limit_batch_size,
    resolve_recipe_name,
)
from omni_tf.config.settings import (
    BASIC_PLAN,
    JOINT_HEAD,
    PLANS,
    SEGMENTATION,
    SPARSE_IMAGES_PER_MASK,
    Levels,
    Settings,
    StudentSettings,
)
from omni_tf.config.training_options import LossOptions
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import convert_lists_to_tuples
from omni_tf.runtime.messages import UserError, raise_errors

DEMO_STEPS = 1000
REFERENCE_LABELED_COUNT = 20  # images, for which a head's default steps suffice
FEW_LABELS_FRACTION, MANY_LABELS_FRACTION, LABELED_TAIL = 1 / 3, 1 / 6, 1 / 3

STORED_ONLY_FIELDS = "views scales view_jitter keep select drop band beam"


def build_teacher_settings(
    options: TrainingOptions, geometry: Geometry, context: TrainingContext
) -> Settings:
    """Return a teacher's settings: the defaults of its recipe, overridden by `options`."""
    recipe_name = resolve_recipe_name(options)
    network = resolve_network_settings(options, recipe_name, geometry, context)
    defaults = _build_default_settings(options, recipe_name, network, geometry, context)
    if defaults.network:  # a custom model's operations may not support half precision
        defaults = replace(defaults, precision="float32")
    settings = _apply_options(_align_batch_size(defaults, context.device.count), options)
    reject_unused_options(options, settings)
    return _apply_epochs(settings, options, context.labeled_count / settings.batch_size)


def build_default_head_settings(
    image_sizes: Sequence[Size], levels: Levels, device: Device
) -> Settings:
    """Return the settings that a default segmentation run would give images of these sizes."""
    options = TrainingOptions(frozen=True)
    plan, context = choose_plan(None, device), TrainingContext(SEGMENTATION, 1, device)
    geometry = build_teacher_geometry(options, SEGMENTATION, image_sizes, plan=plan)
    return build_teacher_settings(options, geometry._replace(levels=levels), context)


def _build_default_settings(
    options: TrainingOptions,
    recipe_name: str,
    network: dict[str, Any],
    geometry: Geometry,
    context: TrainingContext,
) -> Settings:
    """Return the recipe's default settings for a teacher with this network."""
    recipe, device = get_recipe(context.task, recipe_name), context.device
    batch_size = limit_batch_size(
        recipe.batch_size, network, geometry.pixels, context.class_count, options.precision, device
    )
    if not device.is_gpu:
        batch_size = recipe.cpu_batch_size or batch_size
    steps = recipe.teacher_steps(context.labeled_count, options.batch_size or batch_size)
    settings = Settings(
        task=context.task,
        recipe=recipe_name,
        steps=round(steps),
        batch_size=batch_size,
        seed=0,
        flip=context.may_flip,
        **geometry._asdict(),
        **{**recipe.settings, **network},
    )
    if context.demo:
        settings = replace(settings, **{"steps": DEMO_STEPS, **recipe.demo_settings})
    max_factor = PLANS[settings.plan].max_step_factor if recipe.frozen else 1
    factor = min(_compute_data_factor(context), max_factor)
    return replace(settings, steps=round(factor * settings.steps))


def _compute_data_factor(context: TrainingContext) -> float:
    """Return sqrt(mask_count / REFERENCE_LABELED_COUNT) as a multiple of 0.5, at least 1."""
    mask_count = context.labeled_count - context.sparse_count * (1 - 1 / SPARSE_IMAGES_PER_MASK)
    return max(1, round(2 * math.sqrt(mask_count / REFERENCE_LABELED_COUNT)) / 2)


def _apply_plan_defaults(
    student: StudentSettings, options: StudentOptions, context: TrainingContext, batch_size: int
) -> StudentSettings:
    """Return `student` with a labeled tail, and a smaller unlabeled fraction for more labels."""
    if context.sparse_count > context.labeled_count / 2:
        return student  # such labels cannot correct its edges, so it needs its pseudo-labels
    fraction = FEW_LABELS_FRACTION if _compute_data_factor(context) == 1 else MANY_LABELS_FRACTION
    min_fraction = min(2 / batch_size, student.unlabeled_share)  # mixing takes two unlabeled crops
    # A labeled tail would omit `partial_masks`, which label the unlabeled images.
    tail = 0.0 if options.partial_masks else LABELED_TAIL
    return replace(student, unlabeled_share=max(fraction, min_fraction), labeled_tail=tail)


def build_student_settings(
    options: StudentOptions, context: TrainingContext, teacher: Settings, round_number: int
) -> tuple[Settings, StudentSettings]:
    """Return a student's settings. Data-dependent ones, such as augmentation, are its teacher's.

    Its steps and batch size derive from its teacher's only if both train the same network.
    """
    recipe_name = resolve_recipe_name(options, teacher)
    recipe = get_recipe(context.task, recipe_name)
    geometry = build_student_geometry(options, teacher)
    network = resolve_network_settings(options, recipe_name, geometry, context, teacher)
    reference = teacher
    if any(network[key] != getattr(teacher, key) for key in (*ARCHITECTURE_FIELDS, "frozen")):
        reference = _build_default_settings(options, recipe_name, network, geometry, context)
        round_number = 1
    needs_float32 = teacher.precision == "float32" or network["network"]
    precision = options.precision or ("float32" if needs_float32 else None)
    batch_size = reference.batch_size * (recipe.student_batch_factor if round_number == 1 else 1)
    if options.size or options.crop or batch_size > reference.batch_size:
        batch_size = limit_batch_size(
            batch_size, network, geometry.pixels, context.class_count, precision, context.device
        )

    inherited = _inherit_settings(teacher, context.task, recipe_name)
    student = recipe.student
    if recipe.frozen and geometry.plan != BASIC_PLAN:
        student = _apply_plan_defaults(student, options, context, options.batch_size or batch_size)
    student = _apply_options(student, options)
    defaults = replace(
        inherited,
        **network,
        **geometry._asdict(),
        recipe=recipe_name,
        steps=_compute_student_steps(recipe, reference, round_number),
        batch_size=batch_size,
        alpha=recipe.student_weights[0],
        beta=recipe.student_weights[1],
        ema=inherited.ema or (ONLINE_EMA if student.is_online else 0.0),
        precision=precision,
    )
    is_online_by_default = not (options.pseudo_labels or student.reads_store)
    if is_online_by_default and _needs_store(options, defaults, teacher):
        student = replace(student, pseudo_labels="both")
    settings = _apply_options(_align_batch_size(defaults, context.device.count), options)
    _validate_student_settings(settings, student)
    if options.labeled_tail and settings.count_semi_supervised_steps(student) == settings.steps:
        raise UserError(
            f"--labeled-tail needs more than {settings.validation_interval} steps; raise --steps."
        )
    if not options.unlabeled_share:
        student = _align_unlabeled_fraction(student, settings.batch_size, context.device.count)
    reject_unused_options(options, settings, student)
    labeled_per_batch, _ = settings.get_sub_batch_sizes(student)
    return _apply_epochs(settings, options, context.labeled_count / labeled_per_batch), student


def _inherit_settings(teacher: Settings, task: str, recipe_name: str) -> Settings:
    """Return the teacher's settings, with the values that the student's recipe replaces."""
    if recipe_name == teacher.recipe:
        return teacher
    recipe_values = get_recipe(task, recipe_name).settings
    if {recipe_name, teacher.recipe} <= {"default", *HEAD_RECIPES}:
        # Between these related recipes, values that the teacher's options overrode are kept.
        teacher_defaults = get_recipe(task, teacher.recipe).settings
        keys = (key for key in recipe_values if getattr(teacher, key) == teacher_defaults[key])
        return replace(teacher, **{key: recipe_values[key] for key in keys})
    field_defaults: dict[str, Any] = {
        field.name: field.default for field in fields(Settings) if field.default != MISSING
    }
    return replace(teacher, **{**field_defaults, "flip": teacher.flip, **recipe_values})


def _compute_student_steps(recipe: Recipe, reference: Settings, round_number: int) -> int:
    """Return the steps of this round. Rounds beyond the recipe's factors use the last factor."""
    factor = recipe.student_steps[min(round_number, len(recipe.student_steps)) - 1]
    if recipe.frozen and round_number == 1:
        factor *= PLANS[reference.plan].student_step_factor
    return max(1, round(factor * reference.steps))


def _validate_student_settings(settings: Settings, student: StudentSettings) -> None:
    if settings.batch_size < 2:
        raise UserError(
            "A student's batch needs a labeled and an unlabeled image; use --batch-size 2 or more."
        )
    if student.is_online and not settings.ema:
        raise UserError("Online pseudo-labels come from the moving average; raise --ema above 0.")


def _align_unlabeled_fraction(
    student: StudentSettings, batch_size: int, device_count: int
) -> StudentSettings:
    """Return `student` with the fraction rounded to a whole number of images on each device."""
    shard_size = batch_size // device_count
    if device_count == 1 or shard_size < 2:
        return student
    return replace(student, unlabeled_share=student.count_unlabeled(shard_size) / shard_size)


def require_custom_loss(options: TrainingOptions, previous: Settings) -> None:
    """Raise if `previous` trained with a custom loss and `options` specify no loss."""
    if previous.loss and all(getattr(options, field.name) is None for field in fields(LossOptions)):
        raise UserError(
            f"The previous model trained with the custom loss {previous.loss.rpartition('-')[0]}, "
            "which a run does not store. From Python, pass it again as `loss`. For the built-in "
            "loss, use --tversky per-class."
        )


def _needs_store(options: StudentOptions, student: Settings, teacher: Settings) -> bool:
    """Return whether online labels alone would leave the teachers, or an option, without effect."""
    if any(getattr(options, field) is not None for field in STORED_ONLY_FIELDS.split()):
        return True
    return options.has_several_teachers or not should_start_from_teacher(options, student, teacher)


def should_start_from_teacher(
    options: StudentOptions, student: Settings, teacher: Settings
) -> bool:
    """Return whether the student starts from the weights of its teacher."""
    is_same_architecture = all(
        getattr(student, key) == getattr(teacher, key) for key in ARCHITECTURE_FIELDS
    )
    if options.from_teacher and not is_same_architecture:
        raise UserError("--from-teacher needs the teacher's --model, --backbone, --width and head.")
    default = get_recipe(student.task, student.recipe).from_teacher and not options.weights
    if options.from_teacher and options.weights:
        raise UserError("--weights has no effect with --from-teacher.")
    is_requested = default if options.from_teacher is None else options.from_teacher
    return is_same_architecture and is_requested


def _align_batch_size(settings: Settings, device_count: int) -> Settings:
    """Return `settings` with equal shards of at least 2 images, one labeled and one unlabeled."""
    batch_size = max(2, -(-settings.batch_size // device_count)) * device_count
    return replace(settings, batch_size=batch_size) if device_count > 1 else settings


def _apply_epochs(settings: Settings, options: TrainingOptions, steps_per_epoch: float) -> Settings:
    if not options.epochs:
        return settings
    crops_per_image = math.prod(settings.input_size) / math.prod(settings.trained_shape)
    steps = round(options.epochs * crops_per_image * steps_per_epoch)
    return replace(settings, steps=max(1, steps))


def _apply_options[AnySettings: (Settings, StudentSettings)](
    settings: AnySettings, options: TrainingOptions
) -> AnySettings:
    overrides = {
        field.name: value
        for field in fields(settings)
        if field.name not in (*Geometry._fields, "weights", "loss")
        and (value := getattr(options, field.name, None)) is not None
    }
    if isinstance(settings, Settings):  # a custom loss is not stored, so it is never inherited
        overrides["loss"] = compute_loss_id(options.loss)
    return replace(settings, **convert_lists_to_tuples(overrides))


def reject_unused_options(
    options: TrainingOptions, settings: Settings, student: StudentSettings | None = None
) -> None:
    """Raise for all options that have no effect with these settings."""
    unlabeled_count = student.count_unlabeled(settings.batch_size) if student else 0
    task = TASK_DEFAULTS[settings.task]
    lacks_tversky = settings.tversky == "none" and "tversky" not in task.unused_options
    labeled_count = settings.batch_size - unlabeled_count
    rules = [
        (bool(settings.backbone), f"on {settings.model} with a backbone", "width"),
        (not settings.backbone, "on a U-Net that is not pretrained", "weights encoder_rate"),
        (settings.frozen, "on a frozen encoder", "encoder_rate"),
        (True, f"on {task.subject}", " ".join(task.unused_options)),
        (bool(settings.loss), "with a custom loss", "alpha beta tversky cross_entropy"),
        (lacks_tversky, "with --tversky none", "alpha beta"),
        (labeled_count < 2, "with one labeled image per batch", "mix_labeled"),
    ]
    if student:
        rules += [
            (settings.frozen and settings.head == JOINT_HEAD, "on a frozen pose model", "strong"),
            (unlabeled_count < 2, "with one unlabeled image per batch", "mix"),
            (not student.is_online, "with --pseudo-labels stored", "threshold"),
            (not student.reads_store, "with --pseudo-labels online", STORED_ONLY_FIELDS),
        ]
    problems = [
        f"{format_flag(field)} has no effect {reason}."
        for applies, reason, unused_fields in rules
        for field in unused_fields.split()
        if applies and getattr(options, field, None) not in (None, "none")
    ]
    if lacks_tversky and not settings.cross_entropy:
        problems.append("With --tversky none and --cross-entropy 0 there is no loss.")
    has_several_teachers = isinstance(options, StudentOptions) and options.has_several_teachers
    if student and not student.reads_store and has_several_teachers:
        problems.append(
            "--rounds and additional --teachers only change the stored pseudo-labels, so they "
            "have no effect with --pseudo-labels online."
        )
    raise_errors(problems)
