"""An append-only log of finished predictions, from which `predict` resumes."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from omni_tf.datasets.decoding.tiff_pages import find_mask_sidecar
from omni_tf.runtime.files import compute_file_digest, compute_fingerprint

JOURNAL_FILE = ".predicted"

ObjectCounts = dict[str, list[int]]  # pixel count and object count by class name


class JournalRecord(NamedTuple):
    input_key: str  # a hash of the image's content, the model and the options
    output_digests: dict[str, str]  # by relative path
    objects: ObjectCounts | None


class PredictionJournal:
    """Records are keyed by the relative path of an image's first output, its mask or joints."""

    def __init__(self, directory: Path, options_key: str) -> None:
        self._directory, self._options_key = directory, options_key
        self._path, self._lock = directory / JOURNAL_FILE, threading.Lock()
        self._records: dict[str, JournalRecord] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, TypeError):  # a line truncated by SIGKILL
                name, *fields = json.loads(line)
                self._records[name] = JournalRecord(*fields)

    def is_current(self, image: Path, outputs: Sequence[Path]) -> bool:
        """Return whether all `outputs` were computed from this image content, model and options."""
        if not (record := self._records.get(self._get_name(outputs[0]))):
            return False
        try:
            if record.input_key != self._compute_key(image, compute_file_digest(image)):
                return False
            digests = record.output_digests
            return all(digests.get(self._get_name(p)) == compute_file_digest(p) for p in outputs)
        except OSError:  # a deleted output, or an image that prediction will report as unreadable
            return False

    def append(
        self, image: Path, image_digest: str, outputs: Sequence[Path], objects: ObjectCounts | None
    ) -> None:
        digests = {self._get_name(path): compute_file_digest(path) for path in outputs}
        record = JournalRecord(self._compute_key(image, image_digest), digests, objects)
        name = self._get_name(outputs[0])
        with self._lock, self._path.open("a") as file:
            file.write("\n" + json.dumps([name, *record]))
            self._records[name] = record

    def get_objects(self) -> dict[str, ObjectCounts]:
        with self._lock:
            return {name: r.objects for name, r in self._records.items() if r.objects is not None}

    def _compute_key(self, image: Path, image_digest: str) -> str:
        sidecar = find_mask_sidecar(image)
        sidecar_digest = sidecar and compute_file_digest(sidecar)
        return compute_fingerprint(self._options_key, image_digest, sidecar_digest)

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self._directory).as_posix()
