"""`evaluate`: score a run's models or saved predictions, and write the report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_tf.config import EvaluateOptions
from omni_tf.config.resolution.sizes import compute_default_size
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.readers.catalog import DEMO, get_default_source
from omni_tf.datasets.split import measure_levels, sample_image_sizes
from omni_tf.evaluation.run_evaluation import (
    EvaluationConfig,
    RunEvaluation,
    describe_samples,
    log_samples,
)
from omni_tf.evaluation.samples import load_evaluation_samples, require_same_classes
from omni_tf.evaluation.scoring import score_predictions
from omni_tf.evaluation.submission import write_submission
from omni_tf.report.page import Results
from omni_tf.report.tables import log_score_tables
from omni_tf.runtime.events import OutputWritten, emit_event
from omni_tf.runtime.files import write_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.data_sources import (
    open_requested_dataset,
    open_stored_dataset,
    resolve_annotation_options,
)
from omni_tf.tasks.catalog import get_task


def evaluate(options: EvaluateOptions) -> dict[str, Any]:
    """Score what `options` select, and return the content of metrics.json."""
    run = RunDirectory(options.run)
    if not options.predictions:
        # Validate the names before any slow preparation of the data.
        run.list_finished_models([*options.models, *options.ensemble])
    dataset = _open_dataset(options, run)
    if options.predictions:
        metrics = _score_saved_predictions(Path(options.predictions), run, dataset, options.split)
    else:
        require_same_classes(dataset, run)
        if options.submission:
            return write_submission(options, run, dataset)
        get_task(dataset.classes).validate_prediction_options(options)
        metrics = RunEvaluation(run, dataset, _build_config(options)).write_results()
    if options.json:
        write_json(Path(options.json), metrics)
        emit_event(OutputWritten(Path(options.json), "the scores"))
    return metrics


def evaluate_run(run: RunDirectory, dataset: Dataset, tta: bool = False) -> Results:
    """Score all finished models of `run` on the data that it trained on, and write its report."""
    return RunEvaluation(run, dataset, EvaluationConfig(tta=tta)).write_results()


def _open_dataset(options: EvaluateOptions, run: RunDirectory) -> Dataset:
    variant = resolve_annotation_options(options, run)
    if options.data or options.images or (not run.exists and get_default_source() != DEMO):
        return open_requested_dataset(options, run, replace(variant, thesis=False))
    return open_stored_dataset(run, variant)


def _build_config(options: EvaluateOptions) -> EvaluationConfig:
    return EvaluationConfig(
        split=options.split,
        model_names=options.models,
        ensemble_names=options.ensemble,
        is_data_requested=bool(options.data or options.images),
        tta=options.tta,
        view_options=options,
        batch_size=options.batch_size,
        precision=options.precision,
        min_area=options.min_area,
    )


def _score_saved_predictions(
    directory: Path, run: RunDirectory, dataset: Dataset, requested_split: str | None
) -> dict[str, Any]:
    examples = dataset.train or dataset.labeled_examples
    try:
        levels = measure_levels(examples, ())
    except UserError:
        # No network reads these images, so the choice of band has no effect.
        levels = measure_levels(dataset.labeled_examples, (1,))
    resolution = Resolution(compute_default_size(sample_image_sizes(examples)), levels=levels)
    split, samples = load_evaluation_samples(
        dataset, run, requested_split, resolution, allow_out_of_fold=False
    )
    log_samples(dataset, split, samples)
    predictions = get_task(dataset.classes).read_predictions(directory, dataset, samples)
    scores = {"predictions": score_predictions("predictions", predictions, samples, dataset)[0]}
    metrics = describe_samples(dataset, split, samples) | {"models": scores}
    log_score_tables(metrics, dataset.classes)
    return metrics
