"""Opening the dataset that a command's options or a run's record name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omni_tf.config import DataOptions, DistillOptions, EvaluateOptions, TrainingOptions, parse_size
from omni_tf.config.recipes import RECIPES
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.readers.catalog import (
    CITYSCAPES,
    SourceOptions,
    open_datasets,
    open_with_patterns,
)
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.data_changes import (
    DataRecord,
    build_data_mismatch_error,
    describe_variant_change,
)


def open_training_dataset(
    options: DataOptions, run: RunDirectory, thesis: bool | None
) -> tuple[Dataset, SourceOptions]:
    """Return the dataset in `options`, or else the run's, and the variant in which it was read."""
    stored = read_stored_variant(run)
    variant = replace(
        resolve_annotation_options(options, run),
        thesis=stored.thesis if thesis is None else thesis,
        full_size=stored.full_size or _needs_full_size(options),
    )
    sources = _get_sources(options, run)
    is_replacing = thesis is not None and getattr(options, "overwrite", False)
    # Checked before the dataset is opened, since preparing another variant is slow.
    if CITYSCAPES in sources and run.has_training_state and not is_replacing:
        recorded, requested = run.read_data_record()["cityscapes"], serialize_variant(variant)
        if recorded and recorded != requested:
            raise build_data_mismatch_error(run, [describe_variant_change(recorded, requested)])
    if options.from_run and not (sources or options.images):
        raise UserError("--from needs --data: that run's data, then the new labels.")
    if run.exists and not (options.data or options.images):
        return open_stored_dataset(run, variant), variant
    return open_requested_dataset(options, run, variant), variant


def open_stored_dataset(run: RunDirectory, variant: SourceOptions) -> Dataset:
    """Open the dataset in the run's record."""
    record = run.read_data_record()
    for source in record["sources"]:
        if Path(source).is_absolute() and not Path(source).exists():
            raise UserError(
                f"The data of {run.path} is no longer at {source}. Pass its new path as --data; "
                "train, distill and run store it."
            )
    return open_datasets(record["sources"], variant, record["patterns"])


def open_requested_dataset(
    options: DataOptions | EvaluateOptions, run: RunDirectory, variant: SourceOptions
) -> Dataset:
    """Open the dataset in `options`. The run's dataset keeps its --images and --masks patterns."""
    if options.images and options.masks:
        sources = _get_sources(options, run)
        return open_with_patterns(sources, options.images, options.masks, variant)
    origin = _find_run_with_same_source(options, run)
    patterns = origin.read_data_record()["patterns"] if origin else None
    return open_datasets(options.data, variant, patterns)


def serialize_variant(variant: SourceOptions) -> DataRecord:
    """Return the value of `cityscapes` in the data record."""
    return {"thesis": variant.thesis, "full_size": variant.full_size}


def read_stored_variant(run: RunDirectory) -> SourceOptions:
    """Return the options with which the run's dataset was read."""
    if not run.exists:
        return SourceOptions()
    record = run.read_data_record()
    unannotated = "background" if record["assumes_background"] else record["unannotated"]
    return SourceOptions(
        **(record["cityscapes"] or {}),
        unannotated=unannotated,
        lines=record["lines"],
        ignores_weak_labels=record["ignores_weak_labels"],
    )


def resolve_annotation_options(
    options: DataOptions | EvaluateOptions, run: RunDirectory
) -> SourceOptions:
    """Return the run's variant with --unannotated and --lines, or those of a run on its data."""
    origin = _find_run_with_same_source(options, run)
    inherited = read_stored_variant(origin) if origin else SourceOptions()
    unannotated = inherited.unannotated
    # A new model needs an explicit value, so `assumes_background` does not apply to it.
    if origin and (isinstance(options, TrainingOptions) or origin is not run):
        unannotated = origin.read_data_record()["unannotated"]
    is_continued = origin is run and not (options.lines or getattr(options, "overwrite", False))
    return replace(
        read_stored_variant(run),
        unannotated=options.unannotated or unannotated,
        lines=options.lines or inherited.lines,
        ignores_weak_labels=inherited.ignores_weak_labels and is_continued,
    )


def _get_sources(options: DataOptions | EvaluateOptions, run: RunDirectory) -> Sequence[str | Path]:
    return options.data or (run.read_data_record()["sources"] if run.exists else [])


def _find_run_with_same_source(
    options: DataOptions | EvaluateOptions, run: RunDirectory
) -> RunDirectory | None:
    """Return `run` or the run in --from, whichever was created with the first --data value."""
    parent_path = getattr(options, "from_run", None)
    first_source = options.data and str(Path(options.data[0]).resolve())
    for candidate in [run, RunDirectory(parent_path)] if parent_path else [run]:
        if candidate.exists and first_source in (None, candidate.read_data_record()["sources"][0]):
            return candidate
    return None


def _needs_full_size(options: DataOptions) -> bool:
    """Return whether the options need Cityscapes at more than 256x512."""
    if not isinstance(options, TrainingOptions):
        return False
    if options.size:
        height, width = parse_size(options.size)
        return height > 256 or width > 512
    uses_crops = bool(options.crop or RECIPES[options.recipe or "default"].crop)
    return uses_crops and not isinstance(options, DistillOptions)  # that keeps the teacher's size
