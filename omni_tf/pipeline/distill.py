"""The `distill` command: students of finished models, and their controls."""

from dataclasses import replace
from pathlib import Path

from omni_tf.config import DistillOptions
from omni_tf.config.recipes import FROZEN
from omni_tf.config.resolution.pipeline import resolve_distill_config
from omni_tf.config.resolution.settings import require_custom_loss
from omni_tf.config.resolution.sizes import build_student_geometry, resolve_recipe_name
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.inference.predictor import require_same_resolution
from omni_tf.pipeline.core import run_pipeline
from omni_tf.pipeline.custom_components import prepare_custom_components
from omni_tf.pipeline.preparation import PreparedData, resolve_pool_size
from omni_tf.pipeline.stages import get_last_student
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError
from omni_tf.storage import ModelDirectory, RunDirectory, select_best_model
from omni_tf.storage.replacement import open_training_run
from omni_tf.storage.request_resolution import build_data_request


def distill(options: DistillOptions) -> Path:
    """Return the path of the last student's model.keras."""
    run = RunDirectory(options.run)
    teachers = _select_teachers(options, run)
    teacher = teachers[0].spec.settings
    require_custom_loss(options, teacher)
    request, geometry = build_data_request(options, run), build_student_geometry(options, teacher)
    split = request.build_trainable_split(Resolution.from_settings(geometry))
    is_frozen = resolve_recipe_name(options, teacher) == FROZEN
    data = PreparedData.load(request, split, resolve_pool_size(options, split, geometry, is_frozen))
    data.log_summary()
    with open_training_run(run, data.record, "raise"):
        _require_unlabeled(data)
        first_round = 1 + max(model.spec.round for model in teachers)
        config = resolve_distill_config(options, data.context, teacher, first_round)
        config = replace(config, cross_validates=not run.lacks_fold_scores)
        prepare_custom_components(options.own_model, config, data.classes, run)
        models = run_pipeline(data.with_partial_masks(options.partial_masks), config, run, teachers)
    return get_last_student(models).file


def _select_teachers(options: DistillOptions, run: RunDirectory) -> list[ModelDirectory]:
    models = run.list_finished_models(options.teachers)
    if options.teachers:
        require_same_resolution(models)
        return models
    if not (teachers := [model for model in models if model.spec.role == "teacher"]):
        raise UserError(f"{run.path} has no teacher. Train one, or name a model with --teachers.")
    return [select_best_model(teachers)]


def _require_unlabeled(data: PreparedData) -> None:
    if not data.pool.samples:
        raise UserError(
            "There are no unlabeled images. Give a directory with --unlabeled, or train on part "
            "of the labels with --labeled."
        )
    if data.pool.omitted_count:
        count = len(data.pool.samples)
        logger.warning(f"The student takes {count:,} unlabeled images; --pool N takes more.")
