"""From the options of `train`, `distill` or `run` to one `PipelineConfig`."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from omni_tf.config.base import format_flag
from omni_tf.config.pipeline import PipelineConfig, StageConfig, TrainingHooks
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.schedule import Schedule
from omni_tf.config.resolution.sizes import Geometry
from omni_tf.config.resolution.stages import resolve_student_stage, resolve_teacher_stage
from omni_tf.config.settings import FAST, Settings
from omni_tf.config.training_options import (
    AugmentationOptions,
    DistillOptions,
    LossOptions,
    RunOptions,
    StudentOptions,
    TrainingOptions,
    TrainOptions,
)
from omni_tf.runtime.messages import UserError, format_truncated_list


def _get_field_names(*option_types: Any) -> set[str]:
    return {field.name for option_type in option_types for field in fields(option_type)}


# Which of `run`'s options apply to each later stage. It inherits the others from its teacher.
STUDENT_ONLY_FIELDS = _get_field_names(StudentOptions) - _get_field_names(TrainingOptions)
STUDENT_FIELDS = STUDENT_ONLY_FIELDS | {"precision", "loss", "alpha", "beta"}
FINE_TUNING_FIELDS = (STUDENT_FIELDS - {"rounds"}) | {"batch_size", "learning_rate"}
FAST_FIELDS = _get_field_names(LossOptions, AugmentationOptions) | {"precision"}


def resolve_train_config(
    options: TrainOptions, geometry: Geometry, context: TrainingContext
) -> PipelineConfig:
    teacher = replace(resolve_teacher_stage(options, geometry, context), name=options.name)
    return PipelineConfig(teacher=teacher, overwrite=options.overwrite, hooks=get_hooks(options))


def resolve_distill_config(
    options: DistillOptions, context: TrainingContext, teacher: Settings, first_round: int
) -> PipelineConfig:
    students = _resolve_chain(options, context, teacher, first_round)
    if options.name:
        names = [options.name, *(f"{options.name}-{n}" for n in range(2, len(students) + 1))]
        students = [replace(stage, name=name) for stage, name in zip(students, names, strict=True)]
    return PipelineConfig(
        students=students,
        seed_count=options.seeds or 1,
        has_control=options.control,
        overwrite=options.overwrite,
        beam=options.beam,
        hooks=get_hooks(options),
    )


def resolve_run_config(
    options: RunOptions,
    geometry: Geometry,
    context: TrainingContext,
    has_unlabeled: bool,
    schedule: Schedule | None = None,
) -> PipelineConfig:
    """Return the stages of `run`. Without a `schedule` they have their recipes' lengths.

    Fine-tuning is left to `resolve_fine_tuning_stage`, since only a schedule can ask for it.
    """
    teacher = resolve_teacher_stage(options, geometry, context)
    if schedule:
        teacher = teacher.with_settings(steps=schedule.steps)
    has_comparisons = not (schedule and schedule.skips_comparisons)
    config = PipelineConfig(
        teacher=teacher, cross_validates=has_comparisons, hooks=get_hooks(options)
    )
    if not has_unlabeled:
        _reject_student_options(options)
        return config
    # The thesis's students keep their published alpha and beta.
    names = STUDENT_FIELDS - ({"alpha", "beta"} if options.recipe == "thesis" else set())
    student_options = _select_options(options, names, steps=options.student_steps)
    fast = None
    if options.fast:
        fast_options = _select_options(options, FAST_FIELDS, recipe=FAST)
        fast = resolve_student_stage(fast_options, context, teacher.settings)
    return replace(
        config,
        students=_resolve_chain(student_options, context, teacher.settings, 1),
        fast=fast and replace(fast, name=FAST, has_fixed_steps=True),
        seed_count=schedule.seeds if schedule else 1,
        fine_tuning_seed_count=options.seeds or 1,
        has_control=options.control and has_comparisons,
        beam=options.beam,
    )


def resolve_fine_tuning_stage(
    options: RunOptions, context: TrainingContext, config: PipelineConfig
) -> StageConfig:
    """Return the stage that continues the last student, or else the teacher, unfrozen."""
    assert config.teacher
    previous = [config.teacher, *config.students][-1]
    tuning_options = _select_options(options, FINE_TUNING_FIELDS, frozen=False)
    stage = resolve_student_stage(tuning_options, context, previous.settings)
    if config.students:
        return replace(stage, has_fixed_steps=True)
    return replace(stage, student=None, from_teacher=True, has_fixed_steps=True)


def get_hooks(options: TrainingOptions) -> TrainingHooks:
    callbacks = options.callbacks or ()
    return TrainingHooks(loss=options.loss, callbacks=callbacks, tensorboard=options.tensorboard)


def _resolve_chain(
    options: StudentOptions, context: TrainingContext, teacher: Settings, first_round: int
) -> list[StageConfig]:
    stages = []
    for round_number in range(first_round, first_round + options.rounds):
        stages.append(resolve_student_stage(options, context, teacher, round_number))
        teacher = stages[-1].settings
    return stages


def _select_options(options: RunOptions, names: Iterable[str], **values: Any) -> StudentOptions:
    return StudentOptions(**{name: getattr(options, name) for name in names}, **values)


def _reject_student_options(options: RunOptions) -> None:
    names = STUDENT_ONLY_FIELDS | {"fast", "student_steps"}
    student_fields = (field for field in fields(options) if field.name in names)
    if flags := [
        format_flag(f.name) for f in student_fields if getattr(options, f.name) != f.default
    ]:
        raise UserError(
            f"{format_truncated_list(flags)} has no effect without unlabeled images. Add "
            "--unlabeled DIR."
        )
