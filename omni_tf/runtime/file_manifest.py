"""A record of the files that omni-tf wrote in a directory, to detect the user's edits."""

import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from omni_tf.runtime.files import append_suffix, compute_file_digest, write_atomically
from omni_tf.runtime.logs import logger

MANIFEST_NAME = ".written"  # one JSON line for each written file: its relative path and digest
BACKUP_DIRECTORY = ".earlier"
UNKNOWN_DIGEST = "unknown"  # the entry of an unverified file


class FileManifest:
    """The digests of the files that omni-tf wrote in `directory`.

    If the directory has no manifest yet, `unverified_paths` are taken for omni-tf's. Edits to them
    are undetectable, so they move to BACKUP_DIRECTORY instead of being deleted or overwritten.
    """

    def __init__(self, directory: Path, unverified_paths: Iterable[Path] = ()) -> None:
        self.directory, self.manifest_path = directory, directory / MANIFEST_NAME
        candidates = () if self.manifest_path.exists() else unverified_paths
        self._unverified_paths = [path for path in candidates if path.is_file()]
        self._has_backed_up = False
        self._lock = threading.Lock()

    @cached_property
    def _digests(self) -> dict[str, str]:
        """Return all recorded digests of each file, by its relative path.

        A file's digests are concatenated to save memory, since there may be millions of files.
        """
        unverified_names = map(self._get_relative_name, self._unverified_paths)
        digests = defaultdict(str, dict.fromkeys(unverified_names, UNKNOWN_DIGEST))
        content = self.manifest_path.read_bytes() if self.manifest_path.exists() else b""
        for line in content.splitlines():
            with suppress(ValueError, TypeError):  # a line truncated by an interruption
                name, digest = json.loads(line)
                digests[name] += digest
        return digests

    @property
    def paths(self) -> list[Path]:
        names = (name for name in self._digests if ".." not in name and name[0] != "/")
        return [self.directory / name for name in names]

    def is_tracked(self, path: Path) -> bool:
        return self._get_relative_name(path) in self._digests

    def is_unverified(self, path: Path) -> bool:
        return self._digests.get(self._get_relative_name(path)) == UNKNOWN_DIGEST

    def is_unchanged(self, path: Path) -> bool:
        digests = self._digests.get(self._get_relative_name(path))
        return bool(digests and path.is_file() and compute_file_digest(path) in digests)

    def is_user_file(self, path: Path) -> bool:
        """Return whether `path` exists and was created or edited by someone else."""
        return path.exists() and not self.is_unverified(path) and not self.is_unchanged(path)

    def ensure_exists(self) -> None:
        """Create the manifest file, unless it exists."""
        if not self.manifest_path.exists():
            entries = (self._format_entry(path, UNKNOWN_DIGEST) for path in self._unverified_paths)
            with write_atomically(self.manifest_path) as temporary_path:
                temporary_path.write_text("".join(entries))

    def record_files(self, paths: Iterable[Path]) -> None:
        """Record the digests of files that omni-tf has just written."""
        self._append_entries((path, compute_file_digest(path)) for path in paths)

    @contextmanager
    def write_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path that replaces `path`. A user's file there is backed up."""
        with write_atomically(path) as temporary_path:
            yield temporary_path
            digest = compute_file_digest(temporary_path)
            may_be_edited = path.exists() and not self.is_unchanged(path)
            if may_be_edited and compute_file_digest(path) != digest:
                self._move_to_backup(path)
            # Recorded before the rename, so that an interruption cannot make it look edited.
            self._append_entries([(path, digest)])

    def remove_file(self, path: Path) -> None:
        """Delete an unchanged file, back up an unverified one, and leave a user's file."""
        if self.is_unchanged(path):
            path.unlink()
        elif path.exists() and self.is_unverified(path):
            self._move_to_backup(path)

    def _move_to_backup(self, path: Path) -> None:
        backup_directory = self.directory / BACKUP_DIRECTORY
        move_to_unique_path(path, backup_directory / path.relative_to(self.directory))
        if not self._has_backed_up:
            logger.warning(f"Files that may have been edited are kept in {backup_directory}.")
        self._has_backed_up = True

    def _append_entries(self, entries: Iterable[tuple[Path, str]]) -> None:
        self.ensure_exists()
        with self._lock, self.manifest_path.open("a") as file:
            for path, digest in entries:
                name = self._get_relative_name(path)
                if digest not in self._digests[name]:
                    file.write(self._format_entry(path, digest))
                    self._digests[name] += digest

    def _format_entry(self, path: Path, digest: str) -> str:
        return "\n" + json.dumps([self._get_relative_name(path), digest])

    def _get_relative_name(self, path: Path) -> str:
        return path.as_posix().removeprefix(f"{self.directory.as_posix()}/")


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield a.png, a-2.png, a-3.png, and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(append_suffix(path.stem, f"-{number}{path.suffix}"))


def find_unused_path(path: Path) -> Path:
    """Return the first of `iter_numbered_paths(path)` that does not exist."""
    return next(candidate for candidate in iter_numbered_paths(path) if not candidate.exists())


def move_to_unique_path(path: Path, destination_path: Path) -> Path:
    """Move `path` without overwriting anything, and return its new path."""
    destination_path.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(find_unused_path(destination_path))
