"""The `suggest` command: the images to label next, with predicted masks to correct."""

import base64
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from omni_tf.config import SuggestOptions
from omni_tf.config.recipes import TASK_DEFAULTS
from omni_tf.config.resolution.settings import build_default_head_settings
from omni_tf.config.settings import SEGMENTATION, Views
from omni_tf.datasets.classes import ClassTable, Label
from omni_tf.datasets.dataset import list_unlabeled_examples
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.loading import decode_examples
from omni_tf.datasets.readers.cvat_masks import write_cvat
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.split import Split, measure_levels, sample_image_sizes, select_evenly
from omni_tf.datasets.suggested_masks import (
    TAG_PATTERN,
    compute_suggestion_tag,
    store_suggested_masks,
)
from omni_tf.inference.predictor import Predictor, build_predictor
from omni_tf.models.catalog import load_pretrained
from omni_tf.models.encoders.catalog import build_encoder
from omni_tf.models.feature_extraction import build_feature_cache
from omni_tf.pipeline.active_learning import (
    CANDIDATES_PER_SUGGESTION,
    MIN_CANDIDATES,
    PatchExtractor,
    Suggestion,
    compute_pixel_uncertainty,
    select_suggestions,
)
from omni_tf.pipeline.coverage import select_covering_samples
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.report.descriptions import describe_device
from omni_tf.report.images import encode_jpeg, render_labels
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.events import OutputWritten, emit_event, track_progress
from omni_tf.runtime.files import compute_fingerprint, write_atomically, write_csv, write_json
from omni_tf.runtime.logs import log_status
from omni_tf.runtime.messages import UserError, escape_surrogates, raise_errors
from omni_tf.storage import ModelDirectory, RunDirectory, select_best_model
from omni_tf.storage.request_resolution import open_stored_request
from omni_tf.tasks.catalog import TASKS
from omni_tf.training.networks import create_network

MAX_REFERENCE_IMAGES = 50
PREVIEW_COUNT = 8  # the most uncertain suggestions, which the report shows


def suggest(options: SuggestOptions) -> Path:
    """Return the path of the zip."""
    run, output_path = RunDirectory(options.run), Path(options.out) if options.out else None
    if output_path and (output_path.exists() or output_path.with_suffix(".csv").exists()):
        raise UserError(
            f"{output_path} or its CSV exists, and may hold your labels. Use another --out."
        )
    if options.data:
        return _suggest_initial_images(options, run, output_path)
    settings = run.get_best_model(options.model).spec.settings
    if not TASKS[settings.task].can_suggest:
        raise UserError(f"suggest exports masks, and {run.path} estimates poses.")
    request = open_stored_request(run)
    split = request.build_trainable_split(Resolution.from_settings(settings))
    data = PreparedData.load(request, split, None)
    data.log_summary()
    if not data.pool.unlabeled_samples:
        raise UserError(f"{run.path} has no unlabeled images. Give distill some with --unlabeled.")
    pool, count = data.pool.unlabeled_samples, options.count
    return write_suggestions(run, split, pool, count, options.model, output_path)


def write_suggestions(
    run: RunDirectory,
    split: Split,
    unlabeled: Sequence[Sample],
    count: int = SuggestOptions.count,
    model_name: str | None = None,
    output_path: Path | None = None,
) -> Path:
    """Write the `count` most informative images, with the model's masks, as a zip for CVAT."""
    classes, model = split.dataset.classes, run.get_best_model(model_name)
    predictors = [_load_predictor(member, classes) for member in _select_committee(run, model)]
    suggestions = _rank_samples(predictors, split.labeled, unlabeled, count)
    most_uncertain = sorted(suggestions, key=lambda item: -item.uncertainty)[:PREVIEW_COUNT]
    previews = {suggestion.sample.name: "" for suggestion in most_uncertain}

    def write_archive(temporary_path: Path) -> list[str]:
        stems: list[str] = []

        def iter_items() -> Iterator[tuple[str, Sample, np.ndarray]]:
            samples = [suggestion.sample for suggestion in suggestions]
            for sample, mask, *_ in predictors[0].iter_predictions(samples, Views()):
                tag = compute_suggestion_tag(mask, classes.names)
                stems.append(_format_stem(len(stems), sample) + tag)
                if sample.name in previews:
                    overlay = encode_jpeg(render_labels(sample, mask, classes, opacity=0.5))
                    previews[sample.name] = base64.b64encode(overlay).decode()
                yield stems[-1], sample, mask

        write_cvat(temporary_path, iter_items(), classes)
        store_suggested_masks(temporary_path, run.path)
        return stems

    path, rows = _save_suggestions(run, output_path, suggestions, write_archive)
    if not output_path:  # for the report
        with run.write_result(run.resolve_result_path(run.ranking_path)) as temporary_path:
            write_json(
                temporary_path, [row | {"preview": previews.get(row["name"])} for row in rows]
            )
    description = f"{len(suggestions)} images to label next, with the masks of {model.name}"
    emit_event(OutputWritten(path, description))
    return path


def _rank_samples(
    predictors: Sequence[Predictor],
    labeled: Sequence[Sample],
    unlabeled: Sequence[Sample],
    count: int,
) -> list[Suggestion]:
    frozen = next((predictor for predictor in predictors if predictor.settings.frozen), None)
    cache = build_feature_cache(frozen.base_models[0], frozen.precision) if frozen else None
    extractor = PatchExtractor(cache, predictors[0].settings.input_size)
    shuffled = sorted(unlabeled, key=lambda sample: compute_fingerprint("suggest", sample.name))
    pool = shuffled[: max(MIN_CANDIDATES, CANDIDATES_PER_SUGGESTION * count)]
    references = [
        sample.with_resolution(predictors[0].resolution)
        for sample in select_evenly(labeled, MAX_REFERENCE_IMAGES)
    ]
    streams = (predictor.predict_pseudo_labels(pool, Views()) for predictor in predictors)
    uncertainties = (
        (labels[0].sample, compute_pixel_uncertainty([label.values for label in labels]))
        for labels in zip(*streams, strict=True)
    )
    tracked = track_progress(uncertainties, len(pool), "ranking")
    return select_suggestions(extractor, references, tracked, count)


def _select_committee(run: RunDirectory, best: ModelDirectory) -> list[ModelDirectory]:
    """Return `best`, and the best model of each other role with the same size and crop."""
    by_role, expected = defaultdict(list), (best.spec.settings.size, best.spec.settings.crop)
    for model in run.list_finished_models():
        settings = model.spec.settings
        if (settings.size, settings.crop) == expected and model.spec.role != best.spec.role:
            by_role[model.spec.role].append(model)
    return [best, *map(select_best_model, by_role.values())]


def _load_predictor(model: ModelDirectory, classes: ClassTable) -> Predictor:
    # In the precision of its training, a frozen encoder's features are in the cache already.
    settings = model.spec.settings
    precision = (settings.precision or get_device().precision) if settings.frozen else "float32"
    return build_predictor([model], classes, precision=precision)


def _suggest_initial_images(
    options: SuggestOptions, run: RunDirectory, output_path: Path | None
) -> Path:
    """Write the images that best cover a directory without labels, by the default encoder."""
    directory, device = Path(options.data or "").resolve(), get_device()
    if not (examples := list_unlabeled_examples(directory, directory.name)):
        raise UserError(f"--data {directory} is not a directory with images.")
    pool_size = TASK_DEFAULTS[SEGMENTATION].pool_sizes[device.is_gpu]
    candidates = select_evenly(examples, max(pool_size, CANDIDATES_PER_SUGGESTION * options.count))
    levels = measure_levels(candidates, options.bands or ())
    settings = build_default_head_settings(sample_image_sizes(candidates), levels, device)
    classes = ClassTable([Label("a", 0), Label("b", 1)], directory)  # only the encoder is used
    decoded = decode_examples(candidates, classes, Resolution.from_settings(settings))
    samples = list({sample.digest: sample for sample in decoded.get_samples(candidates)}.values())
    raise_errors([] if samples else decoded.skipped)
    log_status("data", f"{directory}: choosing among {len(samples):,} of {len(examples):,} files")
    log_status("device", describe_device())

    assert settings.backbone
    network = create_network(settings, classes)
    load_pretrained(network, settings.backbone, Path(options.weights) if options.weights else None)
    extractor = PatchExtractor(build_feature_cache(network, device.precision), settings.input_size)
    last_layer = slice(-build_encoder(settings.backbone).channels[-1], None)

    def read_patches(sample: Sample) -> np.ndarray:
        return extractor(sample, np.zeros(sample.working_size))[0][:, last_layer]

    suggestions = select_covering_samples(read_patches, samples, options.count)

    def write_archive(temporary_path: Path) -> list[str]:
        paths = (suggestion.sample.example.image for suggestion in suggestions)
        names = [path.relative_to(directory).as_posix() for path in paths]
        with zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive:
            for name in names:
                archive.write(directory / name, f"images/{escape_surrogates(name)}")
        return names

    path, _ = _save_suggestions(run, output_path, suggestions, write_archive)
    emit_event(OutputWritten(path, f"the first {len(suggestions)} images to label"))
    return path


def _format_stem(index: int, sample: Sample) -> str:
    sanitized = re.sub(r"[^\w-]+", "_", TAG_PATTERN.sub("", PurePosixPath(sample.name).stem))[:50]
    return f"{index + 1:03}_{sanitized}"


def _save_suggestions(
    run: RunDirectory,
    output_path: Path | None,
    suggestions: Sequence[Suggestion],
    write_archive: Callable[[Path], list[str]],
) -> tuple[Path, list[dict[str, Any]]]:
    """Write the zip and the CSV of the ranking, and return the zip's path and the CSV's rows.

    `write_archive` fills the zip, and returns the name of each suggestion in it.
    """
    path = output_path or run.resolve_result_path(run.suggestions_path)
    open_output = write_atomically if output_path else run.write_result
    with open_output(path) as temporary_path:
        names = write_archive(temporary_path)
    rows = [
        {"rank": rank, "name": suggestion.sample.name, "uncertainty": suggestion.uncertainty}
        | {"distance": suggestion.distance, "exported_as": name}
        for rank, (suggestion, name) in enumerate(zip(suggestions, names, strict=True), 1)
    ]
    csv_path = path.with_suffix(".csv")
    with open_output(csv_path if output_path else run.resolve_result_path(csv_path)) as temporary:
        write_csv(temporary, rows)
    return path, rows
