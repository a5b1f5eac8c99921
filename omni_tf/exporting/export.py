"""`export`: write a model for another runtime, after verifying it against Keras."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_tf.config import ExportOptions, Size, parse_size
from omni_tf.config.settings import Settings, Views
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.samples import Sample
from omni_tf.evaluation.samples import attach_nodata_mask, load_evaluation_samples
from omni_tf.evaluation.scoring import score_predictions
from omni_tf.inference.exported_predictor import ExportedPredictor, Runner, get_input_format
from omni_tf.inference.predictor import build_predictor
from omni_tf.report.descriptions import describe_model
from omni_tf.report.tables import format_percent
from omni_tf.runtime.backend import get_backend_name
from omni_tf.runtime.events import OutputWritten, emit_event
from omni_tf.runtime.files import remove_path, write_atomically, write_json
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.startup import capture_stderr
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.storage.data_sources import open_stored_dataset, read_stored_variant
from omni_tf.tasks.catalog import parse_stored_classes
from omni_tf.training.batches import load_padded_images, tile_samples

# Importing the formats imports TensorFlow, which must wait until the backend is checked.
if TYPE_CHECKING:
    from omni_tf.exporting.formats import ExportFormat

MAX_INPUT_PIXELS = 4096 * 4096
CALIBRATION_IMAGE_COUNT = 16
MAX_INT8_LOSS = 0.005
SAVED_MODEL_FILES = re.compile(r"(saved_model|fingerprint)\.pb|variables/variables\..*|\.DS_Store")


def export(options: ExportOptions) -> Path:
    """Write the export and its metadata, and return the export's path."""
    if get_backend_name() != "tensorflow":
        raise UserError("export needs TensorFlow, whichever backend trained: unset KERAS_BACKEND.")
    import tensorflow as tf

    # A GPU rounds float32 products to TF32, which would use up much of the check's tolerance.
    with tf.device("CPU:0"):
        return _export_and_verify(options)


def _export_and_verify(options: ExportOptions) -> Path:
    from omni_tf.exporting.formats import FORMATS
    from omni_tf.exporting.verification import verify_export

    output_path = Path(options.out).absolute()
    _validate_destination(output_path, options.overwrite)
    run, export_format = RunDirectory(options.run), FORMATS[options.resolved_format]
    model, record = run.get_best_model(options.model), run.read_data_record()
    classes, settings = parse_stored_classes(record), model.spec.settings
    sample_path, sample_size = Path(record["sample"]["image"]), tuple(record["sample"]["size"])
    size = _resolve_input_size(options, export_format, sample_size)
    scorer = _build_scorer(options, run, model, size)
    predictor = build_predictor([model], classes, 1, caches_features=False, min_area=0)
    log_status(model.name, describe_model(settings, predictor.base_models[0]))

    metadata = classes.to_json()
    metadata.update(levels=settings.levels and asdict(settings.levels), min_area=model.min_area)
    writer = export_format(predictor.base_models[0], predictor.codec, size, metadata)
    with write_atomically(output_path) as temporary_path:
        runner = _write_and_open(writer, temporary_path)
        output_names = verify_export(runner, predictor, sample_path, sample_size, size)
        if scorer:
            metadata["score"] = scorer.score_runner("float32", runner)
        if scorer and options.int8:
            runner = _write_and_open(writer, temporary_path, scorer.load_calibration_images())
            int8_score = scorer.score_runner("int8", runner)
            _validate_int8_loss(metadata["score"] - int8_score, settings)
            metadata["score"] = int8_score
        if output_path.is_dir() or temporary_path.is_dir():
            remove_path(output_path)
    _write_metadata(output_path, metadata, settings, size, output_names)
    return output_path


def _resolve_input_size(
    options: ExportOptions, export_format: "type[ExportFormat]", default_size: Size
) -> Size | None:
    """Return the export's fixed input size, or None if the format takes any size."""
    if export_format.supports_dynamic_size:
        if options.size:
            raise UserError("--size has no effect: this export takes images of any size.")
        return None
    size = parse_size(options.size) if options.size else default_size
    if size and size[0] * size[1] > MAX_INPUT_PIXELS:
        raise UserError(f"An export takes up to {MAX_INPUT_PIXELS:,} pixels. Use a smaller --size.")
    return size


def _write_and_open(
    writer: "ExportFormat", path: Path, calibration: Sequence[np.ndarray] = ()
) -> Runner:
    with capture_stderr():  # the converters log banners
        writer.write(path, calibration)
        return writer.open(path)


def _validate_int8_loss(score_drop: float, settings: Settings) -> None:
    if score_drop > MAX_INT8_LOSS:
        raise UserError(
            f"--int8 loses {100 * score_drop:.2f} {settings.metric.title}, and the limit is "
            f"{format_percent(MAX_INT8_LOSS)}, so nothing was written. Export without it."
        )


def _write_metadata(
    output_path: Path,
    metadata: dict[str, Any],
    settings: Settings,
    size: Size | None,
    output_names: list[str],
) -> None:
    band_count, dtype = get_input_format(settings.levels)
    shape = [1, *(size or ("height", "width")), band_count]
    channels = "stored values" if settings.levels and settings.levels.count else "RGB"
    input_spec = {"name": "image", "dtype": dtype, "shape": shape, "channels": channels}
    metadata_path = _get_metadata_path(output_path)
    write_json(metadata_path, metadata | {"input": input_spec, "outputs": output_names})
    emit_event(OutputWritten(output_path, f"takes {dtype} {channels} of shape {shape}"))
    emit_event(OutputWritten(metadata_path, "its classes, input and outputs"))


def _get_metadata_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.json")


class _ExportScorer:
    """Scores an export as `predict` would use it: on val, or without val on train."""

    def __init__(self, run: RunDirectory, model: ModelDirectory, size: Size | None) -> None:
        self.run, self.model, self.size = run, model, size
        self.dataset = open_stored_dataset(run, read_stored_variant(run))
        self.split = "val" if run.read_data_record()["val"] else "train"
        self.samples = self._load_samples(self.split)

    def _load_samples(self, split: str) -> list[Sample]:
        resolution = Resolution.from_settings(self.model.spec.settings)
        _, samples = load_evaluation_samples(
            self.dataset, self.run, split, resolution, allow_out_of_fold=False
        )
        return samples

    def score_runner(self, name: str, runner: Runner) -> float:
        settings, samples = self.model.spec.settings, self.samples
        predictor = ExportedPredictor(
            runner, self.dataset.classes, settings.levels, self.model.min_area, self.size
        )
        predictions = predictor.iter_predictions(map(attach_nodata_mask, samples), Views())
        scores, _ = score_predictions(name, predictions, samples, self.dataset)
        score = scores[settings.metric.key]
        scope = "val images" if self.split == "val" else "training images; there is no val"
        log_status(name, f"{100 * score:.2f} {settings.metric.title} on {len(samples):,} {scope}")
        return score

    def load_calibration_images(self) -> list[np.ndarray]:
        """Return evenly spaced training images or tiles, padded to the input size."""
        input_size = self.model.spec.settings.input_size
        tiles = tile_samples(self._load_samples("train"), input_size)
        selected = tiles[:: math.ceil(len(tiles) / CALIBRATION_IMAGE_COUNT)]
        return list(load_padded_images(selected, len(selected), input_size))


def _build_scorer(
    options: ExportOptions, run: RunDirectory, model: ModelDirectory, size: Size | None
) -> _ExportScorer | None:
    """Return a scorer for ONNX, which `predict` accepts, and for int8, whose loss is limited."""
    if not (options.int8 or options.resolved_format == "onnx"):
        return None
    try:
        return _ExportScorer(run, model, size)
    except UserError as error:
        if options.int8:
            raise UserError(f"--int8 needs the run's images. {error}") from error
        logger.warning(f"The export is not scored. {error}")
        return None


def _validate_destination(output_path: Path, overwrite: bool) -> None:
    existing_files = (path for path in output_path.rglob("*") if path.is_file())
    names = (path.relative_to(output_path).as_posix() for path in existing_files)
    if not all(map(SAVED_MODEL_FILES.fullmatch, names)):
        raise UserError(
            f"--out {output_path} is a directory with other files. Move them, or use another --out."
        )
    metadata_path = _get_metadata_path(output_path)
    is_empty = output_path.is_dir() and not any(output_path.iterdir())
    if not overwrite and ((output_path.exists() and not is_empty) or metadata_path.exists()):
        raise UserError(
            f"{output_path} or {metadata_path.name} exists. Use another --out, or --overwrite."
        )
