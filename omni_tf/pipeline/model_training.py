"""Training one model in its directory: resuming, checkpoints, the saved model and its score."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import keras
import numpy as np

from omni_tf.config.pipeline import PipelineConfig, TrainingHooks
from omni_tf.config.recipes import PAPER_RECIPES
from omni_tf.config.settings import Settings, Views
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.duplicates import stack_thumbnails
from omni_tf.datasets.samples import Sample, are_labels_sparse
from omni_tf.datasets.split import Split
from omni_tf.evaluation.scoring import score_predictions
from omni_tf.inference.predictor import build_predictor
from omni_tf.models.catalog import load_network, load_pretrained
from omni_tf.models.feature_extraction import build_feature_cache
from omni_tf.pipeline.oom_fallback import PLANNED_BATCH_KEY, find_started_spec, format_oom_hint
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.pipeline.pseudo_labels import load_pseudo_labeled, write_pseudo_labels
from omni_tf.report.descriptions import describe_model, describe_training
from omni_tf.runtime import events
from omni_tf.runtime.backend import OutOfMemoryError, get_device, translate_oom_errors
from omni_tf.runtime.cancellation import cancel_on_signals
from omni_tf.runtime.distributed import get_cluster, send_to_hosts
from omni_tf.runtime.files import derive_seed, remove_path, write_atomically, write_json
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import UserError
from omni_tf.storage import ModelDirectory, ModelSpec, RunDirectory, checkpoints
from omni_tf.storage.feature_cache import FeatureCache
from omni_tf.storage.history import TensorBoardWriter, write_history
from omni_tf.storage.replacement import open_model_directory
from omni_tf.tasks.segmentation.objects import evaluate_min_areas, select_min_area
from omni_tf.tasks.segmentation.store import UNPACKED_DIRECTORY
from omni_tf.training.batches import tile_samples
from omni_tf.training.input_pipeline import TrainingData
from omni_tf.training.networks import create_network
from omni_tf.training.trainer import NonFiniteLossError, Trainer

COLLAPSE_FRACTION = 0.85  # of its starting model's val score, below which a student is stopped
RECOVERY_FILE = "best.keras"  # among the checkpoints: the best state of a training that diverged


class _BatchTooLargeError(Exception):
    """The batch does not fit the device's memory, and nothing has trained yet."""


def train_model(
    data: PreparedData,
    specs: Sequence[ModelSpec],
    config: PipelineConfig,
    run: RunDirectory,
    name: str,
) -> ModelDirectory:
    """Train or resume the model unless it is finished, and score it.

    `specs` have ever smaller batches; the next one is tried when a batch does not fit the memory.
    """
    if run.path / name in config.reported_models:
        return ModelDirectory(name, run.path / name)
    network = None
    for spec in specs[specs.index(find_started_spec(run, specs)) :]:
        with (
            suppress(_BatchTooLargeError),
            open_model_directory(run, spec, name, config.overwrite) as model,
        ):
            if model.finished:
                log_status(name, "is already trained with these settings")
            else:
                network = _train_new_model(data, model, specs, config)
            break
        batch_size = spec.settings.batch_size
        log_status(name, f"ran out of memory at batch_size={batch_size}; retrying with half")
        gc.collect()  # the failed attempt's variables are still on the device
    model = ModelDirectory(name, run.path / name)
    if model.spec.student:
        remove_path(model.pseudo_labels / UNPACKED_DIRECTORY)
    _score_model(model, network, data.split)
    return model


def _train_new_model(
    data: PreparedData, model: ModelDirectory, specs: Sequence[ModelSpec], config: PipelineConfig
) -> keras.Model:
    device = get_device()
    metadata = {"name": device.name, "precision": device.precision}
    planned = {PLANNED_BATCH_KEY: specs[0].settings.batch_size}
    write_json(model.device_path, metadata | planned, durable=True)
    network = load_initial_network(model, data.classes)
    log_status(model.name, describe_model(model.spec.settings, network))
    log_status(model.name, describe_training(model))

    write_pseudo_labels(data, model, config.beam)
    split, pseudo_labeled = data.split, load_pseudo_labeled(data, model)
    _write_thumbnails(model, [*split.labeled, *pseudo_labeled])
    send_to_hosts(str(model.path.absolute()))
    training_data = TrainingData(data.classes, split.labeled, pseudo_labeled, split.val)
    try:
        with translate_oom_errors(format_oom_hint(model.spec)):
            fit_model(model, network, training_data, config.hooks)
    except OutOfMemoryError:
        if model.matches_spec(specs[-1]) or model.has_training_state:  # keep a checkpoint
            raise
        raise _BatchTooLargeError from None
    return network


def fit_model(
    model: ModelDirectory, network: keras.Model, data: TrainingData, hooks: TrainingHooks
) -> None:
    """Train `network` from the model's last checkpoint, and save its best state.

    All hosts call this, and only the chief writes.
    """
    settings = replace(model.spec.settings, precision=model.precision)  # the chief's precision
    observer, is_chief = events.get_observer(), get_cluster().is_chief
    samples = [*data.labeled, *data.pseudo_labeled, *data.val]
    trainer = Trainer(
        network,
        data,
        settings,
        model.spec.student,
        name=model.name,
        seed=_derive_model_seed(model),
        loss=hooks.loss if settings.loss else None,
        callbacks=hooks.callbacks,
        features=open_feature_cache(network, settings, samples) if settings.frozen else None,
        is_distributed=True,
        min_score=_compute_min_score(model, data),
    )
    if checkpoint := checkpoints.read_latest_checkpoint(model.checkpoints):
        trainer.restore_checkpoint(checkpoint)
    if not is_chief:
        trainer.train()
        return

    with ExitStack() as stack:
        tensorboard = None
        if hooks.tensorboard:
            tensorboard = stack.enter_context(closing(TensorBoardWriter(model, trainer.history)))

        def save_checkpoint(checkpoint: checkpoints.Checkpoint) -> None:
            checkpoints.write_checkpoint(model.checkpoints, checkpoint)
            if checkpoint.history and checkpoint.history[-1]["step"] == checkpoint.step:
                write_history(model, checkpoint.history)
                if tensorboard:
                    tensorboard.write_row(checkpoint.history[-1])

        try:
            with cancel_on_signals(observer.cancellation):
                trainer.train(save_checkpoint=save_checkpoint)
        except NonFiniteLossError as error:
            hint = "Finished models are untouched."
            if trainer.history:
                _save_network(trainer, model, RECOVERY_FILE)
                hint += f" The best state so far is {model.checkpoints / RECOVERY_FILE}."
            raise UserError(f"{error} {hint}") from None
    _save_network(trainer, model)
    checkpoints.prune_checkpoints(model.checkpoints, retained_count=1)
    remove_path(model.checkpoints / RECOVERY_FILE)


def _save_network(trainer: Trainer, model: ModelDirectory, checkpoint_name: str = "") -> None:
    write_history(model, trainer.history)
    path = model.checkpoints / checkpoint_name if checkpoint_name else model.file
    network = trainer.export_network()
    if trainer.has_collapsed and (initial := _find_initial_model(model)):
        logger.warning(f"{model.name} collapsed on val, and keeps the weights of {initial.name}.")
        network.set_weights(load_network(initial.file).get_weights())
    with write_atomically(path, durable=True) as temporary_path:
        network.save(temporary_path)


def _find_initial_model(model: ModelDirectory) -> ModelDirectory | None:
    start = model.spec.start
    run = RunDirectory(model.path.parent)
    return run.list_finished_models([start["name"]])[0] if start else None


def _compute_min_score(model: ModelDirectory, data: TrainingData) -> float:
    """Return the val score at which to stop a student that sparse labels may not hold in check."""
    has_sparse_labels = any(sample.has_sparse_labels for sample in data.labeled)
    initial = _find_initial_model(model) if model.spec.student and has_sparse_labels else None
    return COLLAPSE_FRACTION * initial.training_score if initial else 0


def open_feature_cache(
    network: keras.Model, settings: Settings, samples: Sequence[Sample]
) -> FeatureCache:
    """Return the disk cache of the frozen encoder, with capacity for one training on `samples`."""
    cache = build_feature_cache(network, settings.precision or get_device().precision)
    tile_count = len(tile_samples(samples, settings.input_size)) + settings.augmented_copies
    cache.reserve_capacity(tile_count, settings.input_size)
    return cache


def create_run_network(
    run: RunDirectory, settings: Settings, classes: ClassTable, seed: int = 0
) -> keras.Model:
    """Return a built-in network with random weights, or the custom one that `run` stores."""
    if not settings.network:
        return create_network(settings, classes, seed)
    keras.utils.set_random_seed(seed)
    return load_network(run.get_network_path(settings.network))


def load_initial_network(model: ModelDirectory, classes: ClassTable) -> keras.Model:
    """Return the network with the starting model's weights, or with pretrained or random ones."""
    run, settings, start = RunDirectory(model.path.parent), model.spec.settings, model.spec.start
    network = create_run_network(run, settings, classes, _derive_model_seed(model))
    if model.has_training_state and not settings.frozen:
        return network  # the checkpoint holds all weights; a head's lacks the encoder
    if start and (initial := _find_initial_model(model)):
        if initial.digest != start["digest"]:
            raise UserError(
                f"{model.name} would start from {initial.name}, which has been replaced since its "
                "student was trained. Distill from the new one, or use --no-from-teacher."
            )
        network.set_weights(load_network(initial.file).get_weights())
    elif settings.backbone:
        load_pretrained(network, settings.backbone, settings.weights_directory)
    return network


def _derive_model_seed(model: ModelDirectory) -> int:
    return derive_seed(model.spec.settings.seed, model.name)


def _write_thumbnails(model: ModelDirectory, samples: Sequence[Sample]) -> None:
    """Record the images that the model and its starting model train on, for `evaluate`."""
    thumbnails = stack_thumbnails(samples)
    if initial := _find_initial_model(model):
        inherited, known = initial.read_training_thumbnails(), {r.tobytes() for r in thumbnails}
        is_new = [row.tobytes() not in known for row in inherited]
        thumbnails = np.concatenate([thumbnails, inherited[is_new]])
    with write_atomically(model.thumbnails_path, durable=True) as temporary_path:
        np.save(temporary_path, thumbnails)


def _score_model(model: ModelDirectory, network: keras.Model | None, split: Split) -> None:
    """Store the score that `evaluate` would give, by which every command chooses the best model."""
    samples = split.test if split.is_fold else [] if split.folds else split.val
    classes, settings = split.dataset.classes, model.spec.settings
    is_sparse = are_labels_sparse(samples)
    if samples and model.counts is None:
        predictor = build_predictor([model], classes, networks=[network] if network else ())
        predictions = predictor.iter_predictions(samples, Views())
        if classes.has_background and settings.recipe not in PAPER_RECIPES and not is_sparse:
            tracked = events.track_progress(predictions, len(samples), model.name)
            counts = evaluate_min_areas(tracked, classes)
        else:
            counts = score_predictions(model.name, predictions, samples, split.dataset)[1][:, None]
        if split.is_fold:  # the minimum area is chosen on all folds together
            model.write_score(0, counts[:, 0].sum(0), counts)
        else:
            model.write_score(*select_min_area(counts))
    split_name = "fold" if split.is_fold else "val" if samples else None
    score, min_area = (model.val_score, model.min_area) if samples else (None, 0)
    title = settings.metric.for_labels(is_sparse).title
    events.emit_event(
        events.ModelFinished(model.name, model.file, split_name, score, title, min_area)
    )
