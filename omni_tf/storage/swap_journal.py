"""Replacing directories of a run such that an interruption loses nothing.

The renames are written to a journal first, and the next command that opens the run completes them.
An outdated directory is deleted only after it has left the run and the user's files in it have
been moved back.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from omni_tf.runtime.file_manifest import (
    BACKUP_DIRECTORY,
    MANIFEST_NAME,
    FileManifest,
    move_to_unique_path,
)
from omni_tf.runtime.files import TEMPORARY_PREFIX, read_json, remove_path, write_json
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import format_truncated_list
from omni_tf.storage import layout

JOURNAL_NAME, OUTDATED_DIRECTORY = ".swap.json", ".outdated"
EDITED_DIRECTORY = "edited"  # in pseudo_labels/, for the edited files of deleted label stores
SCRATCH_PATTERNS = (
    MANIFEST_NAME,
    layout.OVERWRITE_MARKER,
    ".shards/*",
    ".unpacked/*",
    f"{TEMPORARY_PREFIX}*",
    f"*/{TEMPORARY_PREFIX}*",
)
# The files of a model that users edit. They are backed up if the model has no manifest.
EDITABLE_FILES = ("history.csv", "confidence.png")

Moves = Sequence[tuple[Path, Path]]  # source and destination


def swap_directories(
    run_path: Path, outgoing: Sequence[Path], incoming: Moves = (), archived: Moves = ()
) -> None:
    """Move `archived`, discard the rest of `outgoing`, and move `incoming`. Requires the lock."""
    finalize_swap(run_path)
    overwritten = [destination for _, destination in incoming if destination.exists()]
    archive_paths = dict(archived)
    discarded = [
        (path, run_path / OUTDATED_DIRECTORY / path.relative_to(run_path))
        for path in dict.fromkeys([*outgoing, *overwritten])
        if path not in archive_paths
    ]
    moves = [*archived, *discarded, *incoming]
    names = [[path.relative_to(run_path).as_posix() for path in move] for move in moves]
    write_json(run_path / JOURNAL_NAME, names, durable=True)
    finalize_swap(run_path)


def is_swap_pending(run_path: Path) -> bool:
    return (run_path / JOURNAL_NAME).exists() or (run_path / OUTDATED_DIRECTORY).exists()


def finalize_swap(run_path: Path) -> None:
    """Complete the journal's renames, keep the user's files, and delete the outdated ones."""
    journal_path, outdated = run_path / JOURNAL_NAME, run_path / OUTDATED_DIRECTORY
    for names in read_json(journal_path) if journal_path.exists() else ():
        source, destination = (run_path / name for name in names)
        if source.exists() and not destination.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
    remove_path(journal_path)

    kept_paths: list[Path] = []
    for path in list(outdated.glob("*")):
        if path.name == layout.PSEUDO_LABELS:
            for store_path in list(path.iterdir()):
                kept_paths += _keep_label_files(run_path, store_path, store_path.name)
        elif path.is_dir() and not path.is_symlink() and path.name != layout.FOLDS_DIRECTORY:
            kept_paths += _keep_model_files(run_path, path)
    if kept_paths:
        names = format_truncated_list(kept_paths, 3)
        logger.warning(f"Kept the files that you added or changed: {names}")
    remove_path(outdated)


def _keep_model_files(run_path: Path, model_path: Path) -> list[Path]:
    """Move the user's files from an outdated model back into the run, and return their paths."""
    name, local_store = model_path.name, model_path / layout.PSEUDO_LABELS
    is_finished = (model_path / layout.NETWORK_FILE).exists()
    kept_paths = []
    if local_store.is_dir() and not local_store.is_symlink():
        kept_paths += _keep_label_files(run_path, local_store, name, is_complete=is_finished)
        remove_path(local_store)

    editable_paths = [model_path / file for file in EDITABLE_FILES if is_finished]
    manifest = FileManifest(model_path, unverified_paths=editable_paths)
    _back_up_unverified_files(manifest, run_path)
    for path in list(_iter_user_files(manifest, layout.MODEL_FILES)):
        relative_path = path.relative_to(model_path)
        destination = run_path / name / relative_path
        # A new model must not mistake the edited file for one that it wrote.
        if any(fnmatch(relative_path.as_posix(), pattern) for pattern in layout.FINAL_FILES):
            destination = destination.with_stem(f"{destination.stem}-edited")
        # The manifest marks it as a model directory, which a new model may use.
        FileManifest(run_path / name).ensure_exists()
        kept_paths.append(move_to_unique_path(path, destination))
    return kept_paths


def _keep_label_files(
    run_path: Path, store_path: Path, name: str, is_complete: bool = False
) -> list[Path]:
    """Move the user's files from an outdated label store to pseudo_labels/edited/`name`.

    The labels of a store without a manifest are deleted, or backed up if it `is_complete`.
    """
    if store_path.is_symlink():
        return []
    labels = (path for pattern in layout.LABEL_FILES for path in store_path.rglob(pattern))
    manifest = FileManifest(store_path, unverified_paths=labels if is_complete else ())
    _back_up_unverified_files(manifest, run_path)
    is_partial_store = not manifest.manifest_path.exists() and name != EDITED_DIRECTORY
    known_patterns = layout.LABEL_FILES if is_partial_store else ()
    directory = run_path / layout.PSEUDO_LABELS / EDITED_DIRECTORY / name
    return [
        move_to_unique_path(path, directory / path.relative_to(store_path))
        for path in list(_iter_user_files(manifest, known_patterns))
    ]


def _back_up_unverified_files(manifest: FileManifest, run_path: Path) -> None:
    for path in manifest.paths:
        if manifest.is_unverified(path) and path.exists():
            relative_path = path.relative_to(run_path / OUTDATED_DIRECTORY)
            move_to_unique_path(path, run_path / BACKUP_DIRECTORY / relative_path)


def _iter_user_files(manifest: FileManifest, known_patterns: Sequence[str]) -> Iterator[Path]:
    """Yield the edited files, and the untracked ones that match none of `known_patterns`."""
    patterns = *known_patterns, *SCRATCH_PATTERNS
    for path in manifest.directory.rglob("*"):
        if path.is_dir() and not path.is_symlink():
            continue
        if manifest.is_tracked(path):
            is_user_file = not manifest.is_unchanged(path)
        else:
            name = path.relative_to(manifest.directory).as_posix()
            is_user_file = not any(fnmatch(name, pattern) for pattern in patterns)
        if is_user_file:
            yield path
