"""The output directory of `predict`: each image's files, predictions.json and areas.csv."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.external_masks import PREDICTION_MANIFEST, read_manifest
from omni_tf.datasets.samples import Prediction
from omni_tf.inference.output_files import (
    CONFIDENCE_SUFFIX,
    OVERLAY_SUFFIX,
    assign_output_stems,
    list_previous_outputs,
    validate_output_paths,
)
from omni_tf.inference.prediction_journal import PredictionJournal
from omni_tf.runtime.file_manifest import FileManifest, iter_numbered_paths
from omni_tf.runtime.files import append_suffix, write_csv, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.catalog import get_task

AREAS_FILE = "areas.csv"
# The minimum interval between updates of areas.csv, which bounds what it lacks after SIGKILL.
MIN_FLUSH_SECONDS = 5
# The interval as a multiple of an update's duration, so that large tables cost at most 2%.
FLUSH_INTERVAL_FACTOR = 50


class PredictionWriter:
    """Writes predictions without replacing any input or any file that the user has changed.

    The caller holds the directory's lock. The name of each of `examples` is its output stem.
    """

    def __init__(
        self,
        directory: Path,
        images: Sequence[Path],
        classes: ClassTable,
        options_key: str,
        *,
        overlays: bool,
        confidence: bool,
    ) -> None:
        self.directory, self._classes, self._task = directory, classes, get_task(classes)
        self._manifest_path = directory / PREDICTION_MANIFEST
        self._manifest = self._read_manifest()
        self._extra_suffixes = [OVERLAY_SUFFIX] * overlays + [CONFIDENCE_SUFFIX] * confidence
        existing_stems = {
            name.removesuffix(self._task.suffix): Path(image)
            for name, image in self._manifest["predictions"].items()
        }
        self.examples = list(map(Example, assign_output_stems(images, existing_stems), images))

        previous_outputs = list_previous_outputs(directory, self._manifest)
        outputs = [path for example in self.examples for path in self.get_output_paths(example)]
        validate_output_paths(outputs, images, previous_outputs)
        self._removable_paths = previous_outputs - set(images)
        self._files = FileManifest(directory, unverified_paths=previous_outputs)
        self._journal = PredictionJournal(directory, options_key)
        self._new_names: list[str] = []
        self._next_flush_time = 0.0

    def _read_manifest(self) -> dict[str, Any]:
        if not (manifest := read_manifest(self.directory)):
            if self._manifest_path.exists():
                raise UserError(f"{self._manifest_path} is not omni-tf's. Use another --out.")
            return {"classes": self._classes.names, "predictions": {}, "extras": [], "objects": {}}
        if manifest["classes"] != self._classes.names:
            raise UserError(
                f"{self.directory} holds predictions of other classes. Use another --out."
            )
        return {key: manifest[key] for key in ("classes", "predictions", "extras", "objects")}

    def get_output_paths(self, example: Example) -> list[Path]:
        """Return the path of the mask or the joints, followed by those of the requested extras."""
        suffixes = self._task.suffix, *self._extra_suffixes
        return [self._get_path(example, suffix) for suffix in suffixes]

    def _get_path(self, example: Example, suffix: str) -> Path:
        return self.directory / append_suffix(example.name, suffix)

    def find_edited_output(self, example: Example) -> Path | None:
        """Return the first of the example's outputs that the user has changed."""
        return next(filter(self._files.is_user_file, self.get_output_paths(example)), None)

    def is_current(self, example: Example) -> bool:
        return self._journal.is_current(example.image, self.get_output_paths(example))

    def reserve_outputs(self, examples: Sequence[Example]) -> None:
        """List the outputs in the manifest in advance, so that a killed command can be repeated."""
        self._files.ensure_exists()
        predictions = {append_suffix(e.name, self._task.suffix): str(e.image) for e in examples}
        extras = {append_suffix(e.name, s) for e in examples for s in self._extra_suffixes}
        self._manifest["predictions"] |= predictions
        self._manifest["extras"] = sorted(extras.union(self._manifest["extras"]))
        write_json(self._manifest_path, self._manifest)
        self._new_names = list(predictions)
        self._next_flush_time = time.monotonic() + MIN_FLUSH_SECONDS

    def write_prediction(self, prediction: Prediction) -> None:
        """Write all outputs of one image. Several threads may call this at once."""
        sample, labels = prediction.sample, prediction.labels
        main_path, overlay_path, confidence_path = (
            self._get_path(sample.example, suffix)
            for suffix in (self._task.suffix, OVERLAY_SUFFIX, CONFIDENCE_SUFFIX)
        )
        extras = {}
        if prediction.confidence is not None:
            extras[confidence_path] = Image.fromarray(prediction.confidence)
        if OVERLAY_SUFFIX in self._extra_suffixes:
            preview = sample.render_preview()
            extras[overlay_path] = self._task.draw_labels(preview, labels, sample.size, opacity=0.5)
        # Existing extras show the previous prediction.
        for path in self._removable_paths & {overlay_path, confidence_path}:
            self._files.remove_file(path)
        with self._files.write_file(main_path) as temporary_path:
            objects = self._task.write_prediction(labels, temporary_path)
        for path, image in extras.items():
            with self._files.write_file(path) as temporary_path:
                image.save(temporary_path, compress_level=1, quality=90)
        self._journal.append(sample.example.image, sample.digest, [main_path, *extras], objects)

    def flush_if_due(self) -> None:
        if (start := time.monotonic()) >= self._next_flush_time:
            self._write_summary()
            interval = FLUSH_INTERVAL_FACTOR * (time.monotonic() - start)
            self._next_flush_time = start + max(MIN_FLUSH_SECONDS, interval)

    def finalize_outputs(self) -> Path | None:
        """Drop unwritten outputs from the manifest, and return the path of areas.csv, if any."""
        for name in self._new_names:
            if not self._has_file(name):
                del self._manifest["predictions"][name]
        self._manifest["extras"] = list(filter(self._has_file, self._manifest["extras"]))
        return self._write_summary()

    def _has_file(self, name: str) -> bool:
        return (self.directory / name).exists()

    def _write_summary(self) -> Path | None:
        """Write the manifest, and the areas of the masks that exist."""
        manifest = self._manifest
        objects = manifest["objects"] | self._journal.get_objects()
        names = (name for name in manifest["predictions"] if name in objects)
        manifest["objects"] = {name: objects[name] for name in names if self._has_file(name)}
        write_json(self._manifest_path, manifest)
        return self._write_areas() if manifest["objects"] else None

    def _write_areas(self) -> Path:
        """Write a row for each mask in the directory, including those of previous commands."""
        class_names = self._classes.foreground_first[: -1 if self._classes.has_background else None]
        rows = []
        for mask, class_areas in self._manifest["objects"].items():
            row = {"image": self._manifest["predictions"][mask], "mask": mask}
            for name in class_names:
                row[f"{name} pixels"], row[f"{name} objects"] = class_areas.get(name, (0, 0))
            rows.append(row)
        candidates = iter_numbered_paths(self.directory / AREAS_FILE)
        areas_path = next(path for path in candidates if not self._files.is_user_file(path))
        with self._files.write_file(areas_path) as temporary_path:
            write_csv(temporary_path, rows)
        return areas_path
