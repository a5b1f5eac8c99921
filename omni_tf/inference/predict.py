"""`predict`: write masks or joints for image files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from threading import Thread

import filelock

from omni_tf.config import PredictOptions
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding import cache
from omni_tf.datasets.decoding.images import DECODING_ERRORS, describe_decoding_error
from omni_tf.datasets.external_masks import read_manifest
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.inference.exported_predictor import ExportedPredictor
from omni_tf.inference.loaded_model import LoadedModel
from omni_tf.inference.output_files import collect_input_images, list_previous_outputs
from omni_tf.inference.prediction_writer import PredictionWriter
from omni_tf.report.descriptions import describe_device, describe_model, describe_views
from omni_tf.runtime.cancellation import cancel_on_signals
from omni_tf.runtime.events import OutputWritten, emit_event, get_observer, track_progress
from omni_tf.runtime.files import compute_file_digest, compute_fingerprint
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import UserError, format_truncated_list, raise_errors
from omni_tf.runtime.parallel import map_in_threads

LOCK_FILE = ".predict.lock"


def predict(options: PredictOptions) -> dict[Path, Path]:
    """Write the predictions, and return the path of each image's mask or joints."""
    directory = Path(options.out).resolve()
    previous_outputs = list_previous_outputs(directory, read_manifest(directory))
    images = collect_input_images(options.images, previous_outputs)
    if options.export:
        # This import takes as long as opening the ONNX file, which uses only one core.
        Thread(target=import_module, args=["scipy.ndimage"]).start()
    model = LoadedModel(options, options.batch_size)
    with _lock_output_directory(directory):
        writer = PredictionWriter(
            directory,
            images,
            model.classes,
            _compute_options_key(options, model),
            overlays=options.overlays,
            confidence=options.confidence,
        )
        log_status("data", f"{len(images):,} images")
        _log_predictor(options, model)
        _predict_examples(model, _select_pending_examples(writer), writer, options.confidence)
    return {example.image: writer.get_output_paths(example)[0] for example in writer.examples}


@contextmanager
def _lock_output_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / LOCK_FILE)
    try:
        acquired = lock.acquire(blocking=False)
    except filelock.Timeout:
        logger.warning(f"Waiting for another `predict` command that is writing to {directory}.")
        acquired = lock.acquire()
    with acquired:
        yield


def _select_pending_examples(writer: PredictionWriter) -> list[Example]:
    """Return the examples whose outputs are neither up to date nor edited by the user."""
    candidates, edited_paths = [], []
    for example in writer.examples:
        if path := writer.find_edited_output(example):
            edited_paths.append(path)
        else:
            candidates.append(example)
    if edited_paths:
        logger.warning(
            f"You have changed {format_truncated_list(edited_paths, 3)}. Those images keep their "
            "files; delete one to have it predicted again."
        )
    statuses = zip(candidates, map_in_threads(writer.is_current, candidates), strict=True)
    pending = [example for example, is_current in statuses if not is_current]
    if skipped_count := len(candidates) - len(pending):
        log_status("skipped", f"{skipped_count:,} images whose outputs are up to date")
    return pending


def _predict_examples(
    model: LoadedModel, examples: Sequence[Example], writer: PredictionWriter, confidence: bool
) -> None:
    """Predict and write all readable images, and then raise the errors of the others."""
    if not isinstance(model.predictor, ExportedPredictor):
        model.predictor.limit_batch_size(max(len(examples), 1), model.views)
    writer.reserve_outputs(examples)
    errors: list[str] = []
    written_count = 0
    with cancel_on_signals(get_observer().cancellation):
        predictions = model.predict_samples(_read_samples(examples, model, errors), confidence)
        written = map_in_threads(writer.write_prediction, _iter_until_cancelled(predictions))
        try:
            for _ in track_progress(written, len(examples), "predicting", cancel_message=None):
                written_count += 1
                writer.flush_if_due()
        finally:
            areas_path = writer.finalize_outputs()
        emit_event(OutputWritten(writer.directory, f"{written_count:,} predictions"))
        if areas_path:
            emit_event(OutputWritten(areas_path, "areas and object counts"))
    raise_errors(errors)


def _compute_options_key(options: PredictOptions, model: LoadedModel) -> str:
    """Return a hash of everything besides the image that determines a prediction."""
    weights_digest = compute_file_digest(options.export) if options.export else model.model.digest
    predictor = model.predictor
    parameters = predictor.resolution, predictor.min_area, model.views, options.precision
    return compute_fingerprint(cache.VERSION, weights_digest, *parameters)


def _log_predictor(options: PredictOptions, model: LoadedModel) -> None:
    predictor = model.predictor
    if isinstance(predictor, ExportedPredictor):
        log_status("model", f"{options.model}, in ONNX Runtime")
    else:
        log_status("device", describe_device())
        log_status(model.model.name, describe_model(predictor.settings, predictor.base_models[0]))
        log_status("views", describe_views(model.views))
    if predictor.min_area:
        log_status("min area", f"objects under {predictor.min_area:,} pixels are dropped")


def _iter_until_cancelled(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    """End the stream without an exception, so that the predictions in flight are still written."""
    for prediction in predictions:
        yield prediction
        if get_observer().cancellation.is_cancelled:
            return


def _read_samples(
    examples: Sequence[Example], model: LoadedModel, errors: list[str]
) -> Iterator[Sample]:
    """Yield the readable images, and append a message to `errors` for each of the others."""

    def read_example(example: Example) -> Sample | None:
        try:
            return model.read_sample(example, compute_file_digest(example.image))
        except UserError as error:
            errors.append(str(error))
        except DECODING_ERRORS as error:
            errors.append(f"{example.image} cannot be read: {describe_decoding_error(error)}.")
        return None

    return filter(None, map_in_threads(read_example, examples))
