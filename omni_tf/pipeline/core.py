"""The method from top to bottom: teacher, students and controls, fine-tuning, cross-validation."""

from collections.abc import Sequence
from dataclasses import replace

from omni_tf.config.pipeline import PipelineConfig
from omni_tf.pipeline.cross_validation import cross_validate
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.pipeline.stages import get_last_student, train_students, train_teacher
from omni_tf.runtime.events import RunReady, emit_event
from omni_tf.storage import ModelDirectory, RunDirectory, select_best_model
from omni_tf.storage.folds import find_fold_models


def run_pipeline(
    data: PreparedData,
    config: PipelineConfig,
    run: RunDirectory,
    teachers: Sequence[ModelDirectory] = (),
) -> list[ModelDirectory]:
    """Train the stages of `config` in the locked `run`, and return the models in their order.

    `teachers` teach the first student if `config` has no teacher. Finished models are reused.
    """
    # These raise for what would otherwise fail only after the first models have trained.
    folds = [data.select_fold(names) for names in data.split.folds if config.cross_validates]
    for stage in config.stages:
        stage.count_kept_images(min(len(item.pool.samples) for item in (data, *folds)))
    fold_teachers = [find_fold_models(teacher, run) for teacher in teachers if folds]

    def train_fold(index: int, seed: int) -> list[ModelDirectory]:
        fold_run, sources = run.get_fold(index), [models[index] for models in fold_teachers]
        fold_run.write_data_record(folds[index].record)
        return train_models(folds[index], config.with_seed(seed), fold_run, sources)

    models = train_models(data, config, run, teachers)
    if folds:
        cross_validate(run, data.split, models, train_fold)
    if config.fast:
        best_models = _select_two_best(models)
        fast = config.fast.with_settings(seed=best_models[0].spec.settings.seed)
        only_fast = replace(
            config, teacher=None, students=[fast], fine_tuning=None, fast=None, seed_count=1
        )
        models += run_pipeline(data, only_fast, run, best_models)
    return models


def train_models(
    data: PreparedData,
    config: PipelineConfig,
    run: RunDirectory,
    teachers: Sequence[ModelDirectory],
) -> list[ModelDirectory]:
    """Train the teacher, the students and their controls on one split, and then fine-tune."""
    models = []
    if config.teacher:
        teachers = [train_teacher(data, config.teacher, config, run)]
        models += teachers
        if run.path == run.root and config.students and not config.reported_models:
            emit_event(RunReady(run.path))
    if config.students:
        models += train_students(data, config.students, config, run, teachers, config.seed_count)
    if config.fine_tuning and config.students:
        stages, sources = [config.fine_tuning], [get_last_student(models)]
        models += train_students(data, stages, config, run, sources, config.fine_tuning_seed_count)
    elif config.fine_tuning:
        models.append(train_teacher(data, config.fine_tuning, config, run, initial=teachers[0]))
    return models


def _select_two_best(models: Sequence[ModelDirectory]) -> list[ModelDirectory]:
    """Return the best model and the best other non-teacher; their ensemble beats either."""
    best = select_best_model(models)
    others = [model for model in models if model != best and model.spec.role != "teacher"]
    return [best, select_best_model(others)] if others else [best]
