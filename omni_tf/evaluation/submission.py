"""`evaluate --submission`: predictions in the format of the Cityscapes test server."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from omni_tf.config import EvaluateOptions
from omni_tf.config.resolution.stages import resolve_views
from omni_tf.config.settings import Views
from omni_tf.datasets import cityscapes
from omni_tf.datasets.dataset import Dataset, Example
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.loading import decode_examples
from omni_tf.datasets.samples import Prediction
from omni_tf.inference.predictor import build_predictor
from omni_tf.report.descriptions import describe_device, describe_views
from omni_tf.runtime.events import OutputWritten, emit_event, track_progress
from omni_tf.runtime.file_manifest import FileManifest
from omni_tf.runtime.logs import log_status
from omni_tf.runtime.messages import UserError, format_truncated_list, raise_errors
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import RunDirectory, select_best_model


def write_submission(
    options: EvaluateOptions, run: RunDirectory, dataset: Dataset
) -> dict[str, Any]:
    """Write the predictions of the ensemble, or else of the model that is best on val."""
    examples = [example for example in dataset.test if not example.mask]
    if not dataset.is_cityscapes or not examples:
        raise UserError(
            f"--submission needs the Cityscapes test images; {dataset.source} has none."
        )
    models = run.list_finished_models(options.ensemble or options.models)
    if not options.ensemble:
        models = [select_best_model(models)]
    predictor = build_predictor(
        models, dataset.classes, options.batch_size, options.precision, min_area=options.min_area
    )
    settings, names = models[0].spec.settings, [model.name for model in models]
    views = resolve_views(options, settings, tta=True) if options.tta else Views()
    decoded = decode_examples(examples, dataset.classes, Resolution.from_settings(settings))
    raise_errors(decoded.skipped)
    log_status("data", f"{dataset.source}: {len(examples):,} test images")
    log_status("device", describe_device())
    log_status("model", f"{' and '.join(names)}, {describe_views(views)}")
    directory = Path(options.submission or "")
    predictions = predictor.iter_predictions(decoded.get_samples(examples), views)
    _write_label_ids(directory, examples, predictions)
    description = f"{len(examples):,} labelIds masks; zip this directory for the server"
    emit_event(OutputWritten(directory, description))
    return {"submission": str(directory), "images": len(examples), "models": names}


def _write_label_ids(
    directory: Path, examples: Sequence[Example], predictions: Iterable[Prediction]
) -> None:
    manifest = FileManifest(directory)
    stems = {e.name: e.image.stem.removesuffix(cityscapes.IMAGE_SUFFIX) for e in examples}
    paths = {name: directory / f"{stem}_pred_labelIds.png" for name, stem in stems.items()}
    if user_files := list(filter(manifest.is_user_file, paths.values())):
        names = format_truncated_list(user_files, 3)
        raise UserError(f"That would overwrite {names}. Use another --submission.")
    manifest.ensure_exists()

    def save_prediction(prediction: Prediction) -> None:
        with manifest.write_file(paths[prediction.sample.name]) as temporary_path:
            Image.fromarray(cityscapes.TO_LABEL_ID[prediction.labels]).save(temporary_path)

    saved = map_in_threads(save_prediction, predictions)
    for _ in track_progress(saved, len(examples), "submission"):
        pass
