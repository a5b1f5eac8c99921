"""The directory of one model: its spec, network, history and score."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from omni_tf.runtime.file_manifest import FileManifest
from omni_tf.runtime.files import compute_file_digest, read_json, write_json
from omni_tf.runtime.messages import CorruptFileError
from omni_tf.storage.layout import (
    COLLAPSED_KEY,
    FINAL_FILES,
    NETWORK_FILE,
    PSEUDO_LABELS,
    SPEC_FILE,
)
from omni_tf.storage.migrations import read_csv_history, read_record
from omni_tf.storage.model_spec import ModelSpec, WeightsSource

TIE_MARGIN = 0.01  # about the range of one head's val scores over seeds
EMPTY_SCORE = {"counts": None, "min_area": 0, "labels": None}


@dataclass(frozen=True)
class ModelDirectory:
    name: str
    path: Path

    @property
    def file(self) -> Path:
        return self.path / NETWORK_FILE

    @property
    def digest(self) -> str:
        return compute_file_digest(self.file)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def finished(self) -> bool:
        return self.file.exists()

    @property
    def has_training_state(self) -> bool:
        return self.finished or any(self.checkpoints.glob("step-*.npz"))

    @property
    def has_spec(self) -> bool:
        return (self.path / SPEC_FILE).exists()

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_json(read_record(self.path / SPEC_FILE))

    def matches_spec(self, spec: ModelSpec) -> bool:
        return self.has_spec and self.spec.to_json() == spec.to_json()

    def to_weights_source(self) -> WeightsSource:
        """Return the reference that the spec of a model initialized from this one stores."""
        return {"name": self.name, "digest": self.digest}

    @property
    def base_name(self) -> str:
        """Return the name without the suffix of a --seeds repeat."""
        return re.sub(r"-seed\d+$", "", self.name)

    @property
    def is_seed_repeat(self) -> bool:
        return self.base_name != self.name

    @property
    def pseudo_labels(self) -> Path:
        """Return a student's label store, which students with the same teachers and views share."""
        local_path = self.path / PSEUDO_LABELS
        # Copying a run may have replaced the link with a directory.
        if local_path.is_dir() and not local_path.is_symlink():
            return local_path
        return self.path.parent / PSEUDO_LABELS / self.spec.label_store_name

    def link_pseudo_labels(self) -> None:
        """Create the label store, and a link to it that shows users which one this model reads."""
        self.pseudo_labels.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # the link exists, or the file system has no links
            target = Path("..", PSEUDO_LABELS, self.spec.label_store_name)
            (self.path / PSEUDO_LABELS).symlink_to(target, target_is_directory=True)

    @property
    def selection_path(self) -> Path:
        """Return the file with each unlabeled image's scores and whether it was selected."""
        return self.path / "selection.json"

    @property
    def thumbnails_path(self) -> Path:
        """Return the file with thumbnails of the training images, which evaluation excludes."""
        return self.path / "seen.npy"

    def read_training_thumbnails(self) -> np.ndarray:
        try:
            return np.load(self.thumbnails_path, allow_pickle=False)
        except (ValueError, EOFError, TokenError) as error:
            hint = (
                f"It excludes {self.name}'s training images from its scores. Restore it, or train "
                f"that model again with --overwrite --name {self.name}."
            )
            raise CorruptFileError(self.thumbnails_path, "it cannot be read", hint) from error

    @property
    def device_path(self) -> Path:
        """Return the file that describes the last training device, which the spec omits."""
        return self.path / "device.json"

    def read_device_metadata(self) -> dict[str, Any]:
        """Return the content of device.json, or {} if it is unreadable; it is not essential."""
        try:
            return dict(read_json(self.device_path))
        except (ValueError, TypeError, FileNotFoundError):
            return {}

    @property
    def precision(self) -> str:
        if precision := self.spec.settings.precision:
            return precision
        return self.read_device_metadata().get("precision", "any precision")

    def read_history(self) -> list[dict[str, float]]:
        """Return one row for each validation."""
        path = self.path / "history.json"
        return read_json(path) if path.exists() else read_csv_history(self.path)

    @property
    def has_collapsed(self) -> bool:
        return COLLAPSED_KEY in self.read_history()[-1]

    def record_final_files(self) -> None:
        """Add the files of a newly finished model to its manifest, to detect later edits."""
        paths = (path for pattern in FINAL_FILES for path in self.path.glob(pattern))
        FileManifest(self.path).record_files(paths)

    def _read_score(self) -> dict[str, Any]:
        path = self.path / "score.json"
        return EMPTY_SCORE | (read_json(path) if path.exists() else {})

    def write_score(
        self,
        min_area: int,
        counts: np.ndarray,
        min_area_counts: np.ndarray | None = None,
        labels_digest: str | None = None,
    ) -> None:
        score = {"counts": counts.tolist(), "min_area": min_area, "labels": labels_digest}
        score |= {} if min_area_counts is None else {"trials": min_area_counts.tolist()}
        write_json(self.path / "score.json", score, durable=True)

    @property
    def counts(self) -> np.ndarray | None:
        """Return (intersection, union) by class on val or out of fold; None until it is scored."""
        counts = self._read_score()["counts"]
        return None if counts is None else np.array(counts)

    @property
    def is_scored(self) -> bool:
        return self.counts is not None

    @property
    def min_area(self) -> int:
        """Return the area in pixels below which predicted objects are dropped."""
        return self._read_score()["min_area"]

    @property
    def min_area_counts(self) -> np.ndarray:
        """Return a fold model's counts by image and by candidate `min_area`."""
        return np.array(self._read_score()["trials"])

    @property
    def scored_labels_digest(self) -> str | None:
        """Return a digest of the labels behind `counts`, if they differ from the run's record."""
        return self._read_score()["labels"]

    @property
    def val_score(self) -> float:
        """Return the score by which the best model is selected."""
        if (counts := self.counts) is None:
            return self.training_score
        intersection, union = counts[:, counts[1] > 0]
        return float(np.mean(intersection / union)) if len(intersection) else 0.0

    @property
    def training_score(self) -> float:
        """Return the best validation score during training, at the working resolution."""
        return max(row.get(self.spec.settings.metric.val_key, 0.0) for row in self.read_history())


def select_best_model(models: Iterable[ModelDirectory]) -> ModelDirectory:
    """Return the model with the highest `val_score`, or `training_score` if one is unscored.

    The two are not comparable, since they are measured at different resolutions. Before
    cross-validation there is neither, and the last student is selected.
    """
    models = list(models)
    scored = [model for model in models if model.is_scored]
    if scored and all(model in scored or not model.training_score for model in models):
        return _select_among_ties(sorted(scored, key=lambda model: -model.val_score))
    return max(models, key=lambda model: (model.training_score, model.spec.round))


def _select_among_ties(ranked: Sequence[ModelDirectory]) -> ModelDirectory:
    """Return the first model, or a student among heads that ties with it.

    A small val split rarely has the unusual images on which the unlabeled ones pay.
    """
    best = ranked[0]
    if best.spec.student or not (best.spec.settings.frozen and best.spec.settings.has_tuned_plan):
        return best
    tied = (model for model in ranked if model.val_score > best.val_score - TIE_MARGIN)
    return next(
        (model for model in tied if model.spec.student and model.spec.settings.frozen), best
    )
