"""Opening the directories to train in. Replaced models remain until the new ones are finished."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from omni_tf.runtime.file_manifest import MANIFEST_NAME, find_unused_path
from omni_tf.runtime.files import (
    compute_fingerprint,
    read_json,
    remove_path,
    remove_temporary_files,
    write_json,
)
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.storage import ModelDirectory, ModelSpec, RunDirectory, layout
from omni_tf.storage.data_changes import DataRecord, build_data_mismatch_error, describe_differences
from omni_tf.storage.migrations import write_record
from omni_tf.storage.swap_journal import Moves, swap_directories

# What a command does if the run's models trained on other data. "replace" deletes them, and
# "retrain" archives those that it does not train again.
OnDataChange = Literal["raise", "replace", "retrain"]
# Whether an old model moves to an archive run instead of being deleted, given the new run.
ArchiveRule = Callable[[ModelDirectory, RunDirectory], bool]


class TrainingRun:
    """A locked run. Models train in `target`, which is the run itself or its replacement."""

    def __init__(self, run: RunDirectory, key: str, should_archive: ArchiveRule) -> None:
        self.run, self.target = run, run
        self._key, self._should_archive = key, should_archive

    @property
    def is_replacing(self) -> bool:
        return self.target is not self.run

    def start_replacement(self, record: DataRecord) -> None:
        """Train in an empty run, or resume the replacement that the same command has started."""
        self.target = RunDirectory(self.run.path / layout.REPLACEMENT_DIRECTORY)
        is_resumable = _is_pending(self.target, self._key)
        if _is_pending(self.target, layout.ANY_COMMAND_KEY):
            is_resumable = not describe_differences(self.target.read_data_record(), record)
        if not is_resumable:
            remove_path(self.target.path)
        write_json(self.target.path / layout.PENDING_KEY_FILE, self._key)

    def publish_models(self, adds_controls: bool = False) -> None:
        """Replace the run's models by those of the replacement, and continue in the run itself.

        With `adds_controls`, the control of a replaced student will be trained again, and so is
        not archived.
        """
        if not self.is_replacing:
            return
        run, new_run, old_models = self.run, self.target, self.run.list_models()
        archived = [model for model in old_models if self._should_archive(model, new_run)]
        if adds_controls:
            needed = [model.spec.control for model in archived if model.spec.student]
            controls = (model.spec.control for model in old_models if model.spec.student)
            replaced = [control for control in controls if control not in needed]
            archived = [model for model in archived if not any(map(model.matches_spec, replaced))]
        archived = [model for model in archived if model.finished]
        archive_moves = _list_archive_moves(run, archived) if archived else []
        run.remove_results()
        outgoing = [*(model.path for model in old_models), *_list_model_replacements(run)]
        outgoing += run.path.glob(layout.FOLDS_DIRECTORY)
        # run.json moves first, so that no model is ever next to the record of other data.
        paths = [new_run.path / layout.RUN_FILE, *(model.path for model in new_run.list_models())]
        patterns = f"{layout.PSEUDO_LABELS}/*", layout.FOLDS_DIRECTORY, layout.PENDING_KEY_FILE
        for pattern in *patterns, layout.SCHEDULES_FILE, layout.OPTIONS_FILE:
            paths += new_run.path.glob(pattern)
        incoming = [(path, run.path / path.relative_to(new_run.path)) for path in paths]
        swap_directories(run.path, outgoing, incoming, archive_moves)
        remove_path(new_run.path)
        self.target = run


@contextmanager
def open_training_run(
    run: RunDirectory,
    record: DataRecord,
    on_change: OnDataChange,
    command_key: str = "",
    replace_all: bool = False,
) -> Iterator[TrainingRun]:
    """Lock `run` to train with `record` as its data, and publish the models if the block succeeds.

    They train in a replacement if the run's models trained on other data or `replace_all` is set.
    An interrupted replacement is resumed by a command with the same record and `command_key`.
    """
    key = compute_fingerprint(record, command_key)
    with run.acquire_lock():
        has_models = run.has_training_state
        changes = describe_differences(run.read_data_record(), record) if has_models else []
        if changes and on_change == "raise":
            raise build_data_mismatch_error(run, changes)

        def should_archive(model: ModelDirectory, new_run: RunDirectory) -> bool:
            if on_change == "retrain":
                return _get_model_kind(model) not in map(_get_model_kind, new_run.list_models())
            return not changes and model.base_name not in {m.name for m in new_run.list_models()}

        training_run = TrainingRun(run, key, should_archive)
        if changes or (replace_all and has_models and not _is_pending(run, key)):
            cause = f"The data has changed ({'; '.join(changes)}). " if changes else ""
            logger.warning(f"{cause}The run's models are replaced once the new ones are trained.")
            training_run.start_replacement(record)
        elif replace_all:  # so that a repeated command does not replace this one's models
            write_json(run.path / layout.PENDING_KEY_FILE, key)
        training_run.target.write_data_record(record)
        yield training_run
        training_run.publish_models()
        _clean_up_run(run)


@contextmanager
def open_model_directory(
    run: RunDirectory, spec: ModelSpec, name: str, overwrite: bool = False
) -> Iterator[ModelDirectory]:
    """Yield the directory to train `spec` in, which may hold a checkpoint or the finished model."""
    old = ModelDirectory(name, run.path / name)
    _validate_destination(old, spec, overwrite)
    if old.matches_spec(spec):
        is_replacing = overwrite and old.finished
        is_replacing &= not (old.path / layout.OVERWRITE_MARKER).exists()
    else:
        is_replacing = overwrite and old.has_training_state
    path = run.path / f"{layout.REPLACEMENT_DIRECTORY}-{name}" if is_replacing else old.path
    if not ModelDirectory(name, path).matches_spec(spec):
        if path.exists():
            swap_directories(run.path, [path])
        write_record(path / layout.SPEC_FILE, spec.to_json())
    model = ModelDirectory(name, path)  # a new instance, since `spec` is cached
    if overwrite:
        (path / layout.OVERWRITE_MARKER).touch()
    for directory in path, model.checkpoints:
        remove_temporary_files(directory)
    was_finished = model.finished
    yield model
    if model.finished and not was_finished:
        model.record_final_files()
    if is_replacing:
        repeats = [m.path for m in run.list_models() if m.is_seed_repeat and m.base_name == name]
        swap_directories(run.path, [old.path, *repeats], [(path, old.path)])


def _validate_destination(old: ModelDirectory, spec: ModelSpec, overwrite: bool) -> None:
    """Raise UserError unless a model with `spec` may be trained at the path of `old`."""
    is_model_directory = old.has_spec or (old.path / MANIFEST_NAME).exists()
    if not is_model_directory and (old.path.is_file() or any(old.path.glob("[!.]*"))):
        raise UserError(f"{old.path} exists and is not a model; use another --name or --run.")
    if old.name in spec.teachers:
        raise UserError(f"{old.name} cannot be replaced by its student. Choose another --name.")
    if old.has_training_state and not old.matches_spec(spec) and not overwrite:
        raise UserError(
            f"{old.path} holds a model with other settings. Choose another --name, "
            "or replace it with --overwrite."
        )


def _get_model_kind(model: ModelDirectory) -> tuple[object, ...]:
    """Return a model's role and settings, except those derived from the data or the schedule."""
    settings = replace(model.spec.settings, steps=0, batch_size=0, seed=0)
    settings = replace(settings, size=None, crop=None, levels=None, plan="")
    return model.spec.role, model.spec.round, settings, model.spec.student


def _list_archive_moves(run: RunDirectory, models: list[ModelDirectory]) -> Moves:
    """Return the moves that put `models` and the files that they need into a new archive run."""
    archive_path = find_unused_path(run.path / layout.ARCHIVE_DIRECTORY)
    paths = [run.path / layout.RUN_FILE, *(model.path for model in models)]
    paths += run.path.glob(layout.FOLDS_DIRECTORY)
    stores = {model.pseudo_labels for model in models if model.spec.student}
    paths += [store for store in stores if store.parent not in paths]
    names = format_truncated_list([model.name for model in models])
    logger.warning(f"This command does not retrain {names}. They are kept in {archive_path}.")
    return [(path, archive_path / path.relative_to(run.path)) for path in paths]


def _list_model_replacements(run: RunDirectory) -> list[Path]:
    """Return the directories in which --overwrite has started to replace single models."""
    return list(run.path.glob(f"{layout.REPLACEMENT_DIRECTORY}-*"))


def _is_pending(run: RunDirectory, key: str) -> bool:
    """Return whether the command with `key` was interrupted in `run`."""
    path = run.path / layout.PENDING_KEY_FILE
    return path.exists() and read_json(path) == key


def _clean_up_run(run: RunDirectory) -> None:
    """Remove the markers, outdated folds and unused label stores after a successful command.

    Label stores are deleted only now, since the retry of a failed command may reuse them.
    """
    remove_path(run.path / layout.PENDING_KEY_FILE)
    for marker in list(run.path.glob(f"*/{layout.OVERWRITE_MARKER}")):
        remove_path(marker)
    folds = run.list_folds()
    for fold in (fold for fold in folds if fold.exists):
        _clean_up_run(fold)
    for path in set(run.path.glob(f"{layout.FOLDS_DIRECTORY}/*")) - {fold.path for fold in folds}:
        remove_path(path)
    unfinished = [ModelDirectory(path.name, path) for path in _list_model_replacements(run)]
    models = [*run.list_models(), *(model for model in unfinished if model.has_spec)]
    used_names = {model.spec.label_store_name for model in models if model.spec.student}
    stores = run.path.glob(f"{layout.PSEUDO_LABELS}/*-{'[0-9a-f]' * 16}")
    if unused_stores := [store for store in stores if store.name not in used_names]:
        swap_directories(run.path, unused_stores)
