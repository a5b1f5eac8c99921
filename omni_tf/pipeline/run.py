"""The `run` command: every stage, the suggestions and the report."""

import math
import time
from dataclasses import replace
from typing import Any

from omni_tf.config import RunOptions
from omni_tf.config.pipeline import PipelineConfig
from omni_tf.config.resolution.pipeline import resolve_run_config
from omni_tf.config.resolution.sizes import Geometry
from omni_tf.datasets.split import Split
from omni_tf.evaluation.evaluate import evaluate_run
from omni_tf.pipeline.check import report_data
from omni_tf.pipeline.core import run_pipeline
from omni_tf.pipeline.cross_validation import (
    DEFAULT_FOLDS,
    can_compare_folds,
    describe_folds,
    needs_folds,
)
from omni_tf.pipeline.custom_components import prepare_custom_components
from omni_tf.pipeline.preparation import PreparedData, read_split, resolve_pool_size
from omni_tf.pipeline.run_options import apply_default_network, get_stored_options, inherit_options
from omni_tf.pipeline.scheduling import Scheduler
from omni_tf.pipeline.suggest import write_suggestions
from omni_tf.report.descriptions import describe_device
from omni_tf.runtime.events import RunReady, emit_event
from omni_tf.runtime.files import compute_fingerprint
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import raise_errors
from omni_tf.storage import RunDirectory
from omni_tf.storage.data_changes import get_bands
from omni_tf.storage.data_request import DataRequest
from omni_tf.storage.replacement import OnDataChange, TrainingRun, open_training_run
from omni_tf.storage.request_resolution import build_training_request
from omni_tf.tasks.catalog import get_task

IMPORT_SECONDS = 4  # of Keras, which count toward --minutes


def run(options: RunOptions) -> dict[str, Any]:
    """Return the content of metrics.json."""
    start_time, run_directory = time.monotonic() - IMPORT_SECONDS, RunDirectory(options.run)
    request = build_training_request(options)
    options = inherit_options(options, request, run_directory)
    stored_options = get_stored_options(options)
    options = apply_default_network(options, request.is_demo)
    geometry, data, pool_size = _prepare_data(options, request, run_directory)

    # Resolved before anything trains, so that an invalid option costs no time.
    unscheduled = resolve_run_config(options, geometry, data.context, bool(data.pool.samples))
    prepare_custom_components(options.own_model, unscheduled, data.classes, run_directory)
    key = compute_fingerprint(unscheduled.stages[0].settings, stored_options)
    on_change = _get_change_policy(options, data.request)
    with open_training_run(
        run_directory, data.record, on_change, key, options.overwrite
    ) as training:
        scheduler = Scheduler(options, geometry, data, training.target, start_time)
        config, schedule = scheduler.schedule_stages(unscheduled)
        data = _resize_pool(data, pool_size, schedule.pool)
        config = scheduler.schedule_fast_stage(config, len(data.pool.samples))
        training.target.write_options(stored_options)
        data = data.with_partial_masks(options.partial_masks)
        if _should_report_early(data, config, training):
            config = _train_first_phase(data, config, training)
        run_pipeline(data, config, training.target)
    if data.pool.unlabeled_samples and get_task(data.classes).can_suggest:
        write_suggestions(run_directory, data.split, data.pool.unlabeled_samples)
    return evaluate_run(run_directory, data.request.dataset, options.tta)


def _should_report_early(data: PreparedData, config: PipelineConfig, training: TrainingRun) -> bool:
    if config.fine_tuning or config.fast:
        return not training.is_replacing  # their predecessors stay until they are trained
    has_folds = config.cross_validates and data.split.folds
    return bool(config.has_control or config.seed_count > 1 or has_folds)


def _train_first_phase(
    data: PreparedData, config: PipelineConfig, training: TrainingRun
) -> PipelineConfig:
    """Train and report the model to ship, and return the config of the remaining work."""
    run_directory = training.run
    finished = [model for model in training.target.list_models() if model.finished]
    models = run_pipeline(data, config.first_phase, training.target)
    training.publish_models(adds_controls=config.has_control)
    is_reported = run_directory.report_path.exists() and all(model in finished for model in models)
    # Until their folds have trained, new models cannot displace cross-validated ones.
    if not is_reported and (run_directory.lacks_fold_scores or not data.split.folds):
        evaluate_run(run_directory, data.request.dataset)
        emit_event(RunReady(run_directory.path, has_report=True))
    return replace(config, reported_models=[run_directory.path / model.name for model in models])


def _prepare_data(
    options: RunOptions, request: DataRequest, run_directory: RunDirectory
) -> tuple[Geometry, PreparedData, int | None]:
    """Check the data, and return the teacher's geometry, the data and the size of its pool."""
    request = replace(request, folds=options.folds)
    geometry, split = read_split(options, request)
    if options.folds is None and not split.is_stored and _should_cross_validate(options, split):
        fold_request = replace(request, folds=DEFAULT_FOLDS)
        fold_geometry, fold_split = read_split(options, fold_request)
        if can_compare_folds(fold_split) or options.from_run:
            request, geometry, split = fold_request, fold_geometry, fold_split
    pool_size = resolve_pool_size(options, split, geometry, bool(options.frozen))
    data = PreparedData.load(request, split, pool_size)
    raise_errors(report_data(split, data.pool, run_directory)["problems"])
    request.require_trainable(split)
    log_status("device", describe_device())
    if split.folds:
        logger.warning(describe_folds(split))
    return geometry, data, pool_size


def _should_cross_validate(options: RunOptions, split: Split) -> bool:
    """Return whether to cross-validate: as the parent run did, or if frozen and val is small."""
    if options.from_run:
        return bool(RunDirectory(options.from_run).read_data_record()["folds"])
    return bool(options.frozen) and needs_folds(split)


def _get_change_policy(options: RunOptions, request: DataRequest) -> OnDataChange:
    """Retrain by default only if the files have changed, and not the options that select them."""
    if options.overwrite:
        return "replace"
    if not (record := request.stored_record):
        return "raise"
    has_same_bands = request.bands == get_bands(record)
    has_same_folds = options.folds in (None, len(record["folds"]))
    return "retrain" if has_same_bands and has_same_folds else "raise"


def _resize_pool(data: PreparedData, loaded_size: int | None, size: int | None) -> PreparedData:
    """Return the data with the pool of the schedule's `size`, and log any omitted images."""
    pool = data.pool
    if not pool.samples:
        logger.warning(
            "There are no unlabeled images, so there is no student. Add --unlabeled DIR."
        )
        return data
    if size != loaded_size and (pool.omitted_count or (size or math.inf) < pool.available_count):
        data = PreparedData.load(data.request, data.split, size)
        for note in (note for note in data.pool.notes if note not in pool.notes):
            logger.warning(note)
    if data.pool.omitted_count:
        logger.warning(
            f"The student takes {len(data.pool.unlabeled_samples):,} of the "
            f"{data.pool.available_count:,} unlabeled images, evenly spread. --minutes N or "
            "--pool N takes more."
        )
    return data
