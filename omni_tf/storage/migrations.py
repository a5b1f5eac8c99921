"""Versioned records, and the migration of older run directories to the current format.

Format 2 keeps histories and the ranking only as CSV, pseudo-labels inside each student's
directory, and no file manifest. Format 3 lacks some keys of records, numbers its split rules, and
stores no command key in a pending replacement.

Records are upgraded in memory whenever they are read, so a read-only run can still predict.
`migrate_run` makes the upgrade persistent.
"""

import csv
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_tf.runtime.file_manifest import FileManifest
from omni_tf.runtime.files import read_csv, read_json, write_json
from omni_tf.runtime.messages import CorruptFileError, UserError
from omni_tf.storage import layout
from omni_tf.storage.model_spec import ModelSpec

FORMAT_VERSION = 4
MIN_FORMAT_VERSION = 2

Record = dict[str, Any]

# The keys that records of formats 2 and 3 may lack, and the values that their absence implies.
SETTINGS_DEFAULTS = {
    "head": None,
    "network": None,
    "frozen": False,
    "levels": None,
    "loss": None,
    "plan": "basic",
}
DATA_DEFAULTS: Record = {
    "patterns": None,
    "unannotated": None,
    "lines": None,
    "ignores_weak_labels": True,
    "has_sparse_val": False,
    "levels": None,
    "folds": [],
    "is_fold": False,
    "content": {},
    "unedited_suggestions": [],
}
FORMAT_2_RESULTS = (
    "metrics.json",
    "report.html",
    "to_label.zip",
    "to_label.csv",
    "figures/check.png",
    "figures/curves.png",
    "figures/panels.png",
)


def read_record(path: Path) -> Record:
    """Return the record in `path`, upgraded to the current format."""
    return _upgrade_record(path.name, _read_stored_record(path))


def write_record(path: Path, record: Record) -> None:
    write_json(path, {"format": FORMAT_VERSION, **record}, durable=True)


def needs_migration(run_path: Path) -> bool:
    """Return whether `run_path` holds a readable run of an older format."""
    try:
        return _read_stored_record(run_path / layout.RUN_FILE)["format"] < FORMAT_VERSION
    except (UserError, OSError):
        return False


def migrate_run(run_path: Path) -> None:
    """Convert a run and its nested runs to the current format. The caller holds the lock.

    Each step is idempotent and run.json is written last, so an interrupted migration is repeated.
    """
    if not needs_migration(run_path):
        return
    nested_runs = run_path.glob(f"{layout.FOLDS_DIRECTORY}/*")
    for nested_run in *nested_runs, run_path / layout.REPLACEMENT_DIRECTORY:
        migrate_run(nested_run)
    model_paths = [path.parent for path in run_path.glob(f"*/{layout.SPEC_FILE}")]
    # A format 3 release added to format 2 runs without converting them, so both need both steps.
    _migrate_to_format_3(run_path, model_paths)
    _migrate_to_format_4(run_path, model_paths)


def read_csv_history(model_path: Path) -> list[dict[str, float]]:
    """Return the rows of history.csv, for a model whose history.json could not be created."""
    path = model_path / "history.csv"
    try:
        rows = [{key: float(cell) for key, cell in row.items()} for row in read_csv(path)]
    except (ValueError, TypeError, csv.Error):
        rows = []
    if not rows or not {"step", "loss"} <= rows[0].keys():
        hint = "Save it with commas as the delimiter and points as the decimal separator."
        raise CorruptFileError(path, "its columns cannot be read", hint)
    return rows


def _read_stored_record(path: Path) -> Record:
    try:
        record = read_json(path)
        is_newer = record["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or not omni-tf's; use another --run.") from error
    if is_newer:
        raise UserError(
            f"{path} has format {record['format']}, from a newer omni-tf. Upgrade to open it."
        )
    if record["format"] < MIN_FORMAT_VERSION:
        raise UserError(f"{path} is from a development version of omni-tf. Use another --run.")
    return record


def _upgrade_record(file_name: str, stored: Record) -> Record:
    if stored["format"] == FORMAT_VERSION:
        return stored
    record = stored | {"format": FORMAT_VERSION}
    if file_name == layout.RUN_FILE:
        record["data"] = _upgrade_data_record(stored["data"])
    elif file_name == layout.SPEC_FILE:
        record["settings"] = SETTINGS_DEFAULTS | stored["settings"]
        record["distillation"] = stored["distillation"] and {"pool": None} | stored["distillation"]
    return record


def _upgrade_data_record(stored: Record) -> Record:
    record = DATA_DEFAULTS | stored
    split_rules = record.pop("split_rules", 1)
    return record | {
        "uses_recorded_roles": split_rules < 2,
        "is_measured_with_val": split_rules < 3,
        "assumes_background": "unannotated" not in stored,
    }


def _migrate_to_format_3(run_path: Path, model_paths: list[Path]) -> None:
    manifest = FileManifest(run_path, [run_path / name for name in FORMAT_2_RESULTS])
    manifest.ensure_exists()
    _convert_ranking(manifest)
    for model_path in model_paths:
        # A damaged file stays as it is, and is reported by the command that needs it.
        with suppress(UserError, FileNotFoundError):
            _convert_history(model_path)
        with suppress(UserError):
            _move_pseudo_labels(model_path)


def _convert_ranking(manifest: FileManifest) -> None:
    """Create ranking.json from to_label.csv, unless the user has changed the CSV's structure."""
    path = manifest.directory / layout.RANKING_FILE
    if path.exists():
        return
    try:
        rows = [
            {"rank": int(row["rank"]), "name": row["name"]}
            | {key: float(row[key]) for key in ("uncertainty", "distance")}
            for row in read_csv(manifest.directory / "to_label.csv")
        ]
        with manifest.write_file(path) as temporary_path:
            write_json(temporary_path, rows, durable=True)
    except (FileNotFoundError, ValueError, KeyError, TypeError, csv.Error):
        return


def _convert_history(model_path: Path) -> None:
    path = model_path / "history.json"
    if (model_path / layout.NETWORK_FILE).exists() and not path.exists():
        with suppress(ValueError):  # JSON cannot store NaN
            write_json(path, read_csv_history(model_path), durable=True)


def _move_pseudo_labels(model_path: Path) -> None:
    """Move a student's labels to the run's label store, unless that exists already."""
    spec = ModelSpec.from_json(read_record(model_path / layout.SPEC_FILE))
    if not spec.student:
        return
    local_path = model_path / layout.PSEUDO_LABELS
    store_path = model_path.parent / layout.PSEUDO_LABELS / spec.label_store_name
    if local_path.is_dir() and not local_path.is_symlink() and not store_path.exists():
        labels = (path for pattern in layout.LABEL_FILES for path in local_path.rglob(pattern))
        FileManifest(local_path, unverified_paths=labels).ensure_exists()
        store_path.parent.mkdir(exist_ok=True)
        local_path.rename(store_path)
    if spec.student.reads_store and store_path.exists():
        with suppress(OSError):  # the link exists, or the file system has no links
            target = Path("..", layout.PSEUDO_LABELS, store_path.name)
            local_path.symlink_to(target, target_is_directory=True)


def _migrate_to_format_4(run_path: Path, model_paths: list[Path]) -> None:
    key_path = run_path / layout.PENDING_KEY_FILE
    if run_path.name == layout.REPLACEMENT_DIRECTORY and not key_path.exists():
        write_json(key_path, layout.ANY_COMMAND_KEY, durable=True)
    paths = [model_path / layout.SPEC_FILE for model_path in model_paths]
    paths += [run_path / layout.SCHEDULES_FILE, run_path / layout.OPTIONS_FILE]
    for path in filter(Path.exists, paths):
        with suppress(UserError):  # a damaged record is reported when it is read
            _rewrite_record(path)
    _rewrite_record(run_path / layout.RUN_FILE)


def _rewrite_record(path: Path) -> None:
    """Store the upgraded record, unless the manifest shows that the user has edited the file."""
    record, manifest = read_record(path), FileManifest(path.parent)
    if not manifest.is_tracked(path):
        write_record(path, record)
    elif manifest.is_unchanged(path):
        with manifest.write_file(path) as temporary_path:
            write_record(temporary_path, record)
