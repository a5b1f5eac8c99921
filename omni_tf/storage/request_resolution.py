"""Resolving a command's data options against its run and the run in --from."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from omni_tf.config import DataOptions, TrainingOptions
from omni_tf.config.settings import Levels
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.name_lookup import LabeledSelection, parse_labeled
from omni_tf.datasets.readers.demo.directories import DEFAULT_LABELED_COUNTS
from omni_tf.datasets.suggested_masks import SUGGESTIONS_DIRECTORY, SuggestedMasks
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.data_changes import DataRecord, has_unchanged_images, is_same_source
from omni_tf.storage.data_request import DataRequest
from omni_tf.storage.data_sources import open_training_dataset


class _ImageSelection(NamedTuple):
    labeled: LabeledSelection
    unlabeled_directories: list[str]
    parent_run: DataRecord | None


def build_data_request(
    options: DataOptions, run: RunDirectory, thesis: bool | None = None
) -> DataRequest:
    """Return the requested data. Only commands that can start a run pass `thesis`."""
    dataset, variant = open_training_dataset(options, run, thesis)
    record = _read_matching_record(run, dataset)
    selection = _resolve_selection(options, run, dataset, record)
    is_trained = record and run.has_training_state and selection.labeled == record["labeled"]
    bands, has_fixed_levels, levels = _find_levels(options, run, dataset, selection.parent_run)
    return DataRequest(
        dataset=dataset,
        variant=variant,
        label_selection=selection.labeled,
        unlabeled_directories=selection.unlabeled_directories,
        parent_run=selection.parent_run,
        suggested_masks=find_suggested_masks(run, selection.parent_run),
        bands=bands,
        has_fixed_levels=has_fixed_levels,
        levels=levels,
        stored_record=record if is_trained else None,
    )


def build_training_request(options: TrainingOptions) -> DataRequest:
    return build_data_request(options, RunDirectory(options.run), thesis=options.recipe == "thesis")


def open_stored_request(run: RunDirectory) -> DataRequest:
    """Return the data as `run` has recorded it, even if none of its models has trained yet."""
    request = build_data_request(DataOptions(run=run.path), run)
    return replace(request, stored_record=run.read_data_record())


def find_suggested_masks(run: RunDirectory, parent_run: DataRecord | None) -> SuggestedMasks:
    """Return the masks suggested by `run`, by the run in --from, and by their sibling runs."""
    runs = _list_lineage(run, parent_run)
    is_unedited: dict[str, bool] = {}
    for record in (origin.read_data_record() for origin in runs if origin.exists):
        digests = record["train"] | record["val"] | record["test"]
        is_unedited |= {mask_digest: False for _, mask_digest, _ in digests.values()}
        is_unedited |= dict.fromkeys(record["unedited_suggestions"], True)
    parents = dict.fromkeys(origin.path.parent for origin in runs)
    patterns = "*/to_label*.zip", f"*/{SUGGESTIONS_DIRECTORY}/*.zip"
    archives = (path for parent in parents for pattern in patterns for path in parent.glob(pattern))
    return SuggestedMasks(archives, is_unedited)


def _list_lineage(run: RunDirectory, parent_run: DataRecord | None) -> list[RunDirectory]:
    return [run, RunDirectory(parent_run["run"])] if parent_run else [run]


def _read_matching_record(run: RunDirectory, dataset: Dataset) -> DataRecord | None:
    """Return the run's data record if it describes `dataset`."""
    record = run.read_data_record() if run.exists else None
    return record if record and is_same_source(record, dataset) else None


def _resolve_selection(
    options: DataOptions, run: RunDirectory, dataset: Dataset, record: DataRecord | None
) -> _ImageSelection:
    """Apply --from, --labeled and --unlabeled to the selection in `record`, or to the default."""
    labeled: LabeledSelection = DEFAULT_LABELED_COUNTS.get(dataset.source)
    directories, parent_run = [], None
    if record:
        labeled, directories, parent_run = record["labeled"], record["unlabeled"], record["earlier"]
    parent_path = options.from_run and Path(options.from_run).resolve()
    if parent_path and not (parent_run and parent_run["run"] == str(parent_path)):
        if parent_path == run.path.resolve():
            raise UserError(f"--from {options.from_run} starts a new run; name it with --run.")
        labeled, directories, parent_run = _inherit_selection(RunDirectory(parent_path), dataset)
    if options.labeled is not None:
        requested = parse_labeled(options.labeled, dataset)
        if not parent_run:
            labeled = requested
        elif requested not in (None, parent_run["labeled"]):
            raise UserError(
                "With --from, the parent run's labels and all new ones train. Drop --labeled."
            )
    if options.unlabeled is not None:
        directories = [str(Path(directory).resolve()) for directory in options.unlabeled]
    return _ImageSelection(labeled, directories, parent_run)


def _inherit_selection(parent: RunDirectory, dataset: Dataset) -> _ImageSelection:
    """Return the selection of the run in --from, plus all labels of the added data sources."""
    record = parent.read_data_record()
    labeled = None
    if record["labeled"] is not None:
        if not is_same_source(record, dataset):
            raise UserError(f"--data must start with the data of {parent.path}, in its order.")
        added_indices = range(len(record["sources"]), len(dataset.sources))
        prefixes = tuple(f"data{index + 1}/" for index in added_indices)
        added = [example.name for example in dataset.train if example.name.startswith(prefixes)]
        labeled = [*record["train"], *added]
    held_out = {
        role: {name: digests[0] for name, digests in record[role].items()}
        for role in ("val", "test")
    }
    initial_selection = (record["earlier"] or record)["labeled"]
    parent_run = {"run": str(parent.path), "held": held_out, "labeled": initial_selection}
    return _ImageSelection(labeled, record["unlabeled"], parent_run)


def _find_levels(
    options: DataOptions, run: RunDirectory, dataset: Dataset, parent_run: DataRecord | None
) -> tuple[tuple[int, ...], bool, Levels | None]:
    """Return the bands, whether `run` or the run in --from fixes the levels, and those levels."""
    bands = tuple(options.bands or ())
    for origin in _list_lineage(run, parent_run):
        if record := _read_matching_record(origin, dataset):
            levels = Levels.from_json(record["levels"])
            stored_bands = levels.bands if levels else ()
            bands = bands or stored_bands
            is_fixed = origin.has_training_state and (levels or origin is run)
            if is_fixed and bands == stored_bands and has_unchanged_images(record, dataset):
                return bands, True, levels
    return bands, False, None
