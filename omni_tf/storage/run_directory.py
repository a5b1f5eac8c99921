"""The run directory: its data record, models, results and lock."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from omni_tf.config.settings import FAST
from omni_tf.datasets.readers.arrays import relocate_path
from omni_tf.runtime.file_manifest import FileManifest, iter_numbered_paths
from omni_tf.runtime.files import compute_fingerprint, read_json
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.storage import layout
from omni_tf.storage.migrations import migrate_run, needs_migration, read_record, write_record
from omni_tf.storage.model_directory import ModelDirectory, select_best_model
from omni_tf.storage.swap_journal import finalize_swap, is_swap_pending

ROLES = ("teacher", "student", "control")


class RunDirectory:
    """Opening a run completes an interrupted swap and migrates it, if it is writable and idle."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.metrics_path = self.path / "metrics.json"
        self.report_path = self.path / "report.html"
        self.figures_directory = self.path / "figures"
        self.suggestions_path = self.path / "to_label.zip"
        self.ranking_path = self.path / layout.RANKING_FILE
        self._record_path = self.path / layout.RUN_FILE
        self._schedules_path = self.path / layout.SCHEDULES_FILE
        self._options_path = self.path / layout.OPTIONS_FILE
        # A nested run is migrated with its root, whose lock protects it.
        is_nested = self._is_fold or self.path.name == layout.REPLACEMENT_DIRECTORY
        if is_swap_pending(self.path) or (not is_nested and needs_migration(self.path)):
            with suppress(UserError, OSError), self.acquire_lock():
                pass

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the run against other commands, or raise UserError if one holds the lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another command is training in {self.path}. Wait for it, or use another --run."
            ) from None
        with lock:
            finalize_swap(self.path)
            migrate_run(self.path)
            yield

    @property
    def exists(self) -> bool:
        return self._record_path.exists()

    @property
    def _is_fold(self) -> bool:
        return self.path.parent.name == layout.FOLDS_DIRECTORY

    @property
    def root(self) -> Path:
        """Return the user's run directory, which contains folds, replacements and archives."""
        path = self.path.parents[1] if self._is_fold else self.path
        has_archive_name = re.fullmatch(rf"{layout.ARCHIVE_DIRECTORY}(-\d+)?", path.name)
        is_archive = has_archive_name and (path.parent / layout.RUN_FILE).exists()
        return path.parent if path.name == layout.REPLACEMENT_DIRECTORY or is_archive else path

    def read_data_record(self) -> dict[str, Any]:
        if not self.exists:
            raise UserError(
                f"There is no run in {self.path}. Start one with `omni-tf train --run "
                f"{self.path}`, or point --run at another directory."
            )
        record = read_record(self._record_path)["data"]
        for key in "sources", "unlabeled":
            record[key] = [relocate_path(path, self.root) for path in record[key]]
        record["sample"]["image"] = relocate_path(record["sample"]["image"], self.root)
        return record

    def write_data_record(self, data: dict[str, Any]) -> None:
        write_record(self._record_path, {"data": data})

    def read_options(self) -> dict[str, Any]:
        """Return the options of the latest `run` command, which a later one may inherit."""
        return read_record(self._options_path)["flags"] if self._options_path.exists() else {}

    def write_options(self, options: dict[str, Any]) -> None:
        write_record(self._options_path, {"flags": options})

    def read_schedules(self) -> dict[str, Any]:
        """Return the schedule of each `run` command, by a fingerprint of its options and labels."""
        path = self._schedules_path
        return read_record(path)["schedules"] if path.exists() else {}

    def add_schedule(self, key: str, schedule: dict[str, Any]) -> None:
        """Store a schedule. The caller holds the lock."""
        write_record(self._schedules_path, {"schedules": self.read_schedules() | {key: schedule}})

    def resolve_result_path(self, path: Path) -> Path:
        """Return `path`, or a numbered variant if the user has created or edited that file."""
        manifest = FileManifest(self.path)
        free_path = next(p for p in iter_numbered_paths(path) if not manifest.is_user_file(p))
        if free_path != path:
            logger.warning(f"You created or changed {path}, so the new one is {free_path.name}.")
        return free_path

    def write_result(self, destination_path: Path) -> AbstractContextManager[Path]:
        """Atomically write a file that later commands may replace unless the user edits it."""
        return FileManifest(self.path).write_file(destination_path)

    def remove_results(self) -> None:
        """Remove the unedited results, except the figure of `check`, which shows only data."""
        manifest = FileManifest(self.path)
        for path in manifest.paths:
            if not path.stem.startswith("check"):
                manifest.remove_file(path)

    def read_suggestions(self) -> list[dict[str, Any]]:
        """Return the latest ranking of unlabeled images, or [] if there is no readable one."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return [
                {key: row[key] for key in ("rank", "name")}
                | {key: float(row[key]) for key in ("uncertainty", "distance")}
                | {"preview": base64.b64decode(row.get("preview") or "")}  # a JPEG, or empty
                for row in read_json(self.ranking_path)
            ]
        return []

    def get_fold(self, index: int) -> "RunDirectory":
        """Return the nested run of fold `index`. Its name depends on the labels and the folds."""
        record = self.read_data_record()
        key = compute_fingerprint(*(record[name] for name in ("classes", "train", "val", "folds")))
        return RunDirectory(self.path / layout.FOLDS_DIRECTORY / f"{index + 1}-{key[:8]}")

    def list_folds(self) -> list["RunDirectory"]:
        return [self.get_fold(index) for index in range(len(self.read_data_record()["folds"]))]

    @property
    def lacks_fold_scores(self) -> bool:
        """Whether the run has folds instead of val, and has not trained them yet."""
        has_folds = bool(self.read_data_record()["folds"])
        return has_folds and not any(model.is_scored for model in self.list_models())

    @property
    def has_interrupted_replacement(self) -> bool:
        """Whether a command has replaced the run's models, and has not finished its later ones."""
        return (self.path / layout.PENDING_KEY_FILE).exists()

    def get_network_path(self, digest: str) -> Path:
        """Return the file of a custom model with its initial weights, which nested runs share."""
        return self.root / ".networks" / f"{digest}.keras"

    def list_models(self) -> list[ModelDirectory]:
        """Return all models, finished or not: teachers, students, controls, then --fast ones."""
        if not self.exists:
            return []

        def get_sort_key(model: ModelDirectory) -> tuple[bool, int, int, str]:
            is_fast = model.spec.settings.recipe == FAST and model.spec.role != "teacher"
            return is_fast, ROLES.index(model.spec.role), len(model.name), model.name

        directories = (path.parent for path in self.path.glob(f"[!.]*/{layout.SPEC_FILE}"))
        return sorted((ModelDirectory(path.name, path) for path in directories), key=get_sort_key)

    @property
    def has_training_state(self) -> bool:
        return any(model.has_training_state for model in self.list_models())

    def list_finished_models(self, names: Sequence[str] = ()) -> list[ModelDirectory]:
        """Return the finished models called `names`, or all finished models if that is empty."""
        self.read_data_record()  # raises if there is no run
        finished = {model.name: model for model in self.list_models() if model.finished}
        if not finished:
            raise UserError(
                f"{self.path} has no finished model. Run `omni-tf train --run {self.path}` "
                "first; repeating an interrupted command continues it."
            )
        if missing := [name for name in names if name not in finished]:
            raise UserError(
                f"{self.path} has no finished model named {format_truncated_list(missing)}; "
                f"it has {', '.join(finished)}."
            )
        return [finished[name] for name in names or finished]

    def list_comparable_models(self) -> list[ModelDirectory]:
        """Return the finished models, without those that lack the folds that others have."""
        models = self.list_finished_models()
        if not self.list_folds() or self.lacks_fold_scores:
            return models
        return [model for model in models if model.is_scored]

    def get_best_model(self, name: str | None = None) -> ModelDirectory:
        """Return the finished model called `name`, or else the one with the best val score."""
        models = self.list_finished_models([name]) if name else self.list_comparable_models()
        return select_best_model(models)
