"""Atomic writes, JSON and CSV files, digests, and the cache directory."""

import csv
import errno
import hashlib
import itertools
import json
import lzma
import os
import re
import shutil
import unicodedata
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import CorruptFileError, FileLockedError, UserError, escape_surrogates

_JSON_ENCODER = json.JSONEncoder(default=str)  # `json.dumps` would build one for each call

TEMPORARY_PREFIX = ".draft-"
# Output formats that no command reads, and that a viewer may keep locked.
VIEWER_SUFFIXES = (".csv", ".html")
MAX_NAME_BYTES = 255  # on common file systems
# The exceptions that `zipfile` raises for a corrupt or encrypted archive.
ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    ValueError,
)


def compute_fingerprint(*values: object) -> str:
    """Return a hash of the values' JSON form, which is the same in every process."""
    return hashlib.sha256(_JSON_ENCODER.encode(values).encode()).hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def derive_seed(*values: object) -> int:
    return int(compute_fingerprint(*values), 16) % 2**31


@contextmanager
def write_atomically(
    path: Path, durable: bool = False, rename_if_locked: bool = True
) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success.

    A `durable` file is synced to disk first. If another program has locked `path`, a file with
    one of the VIEWER_SUFFIXES gets a numbered name, unless `rename_if_locked` is false.
    Otherwise FileLockedError is raised.
    """
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file)
        _replace_file(temporary_path, path, rename_if_locked and path.suffix in VIEWER_SUFFIXES)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk is full, so {path} was not written. Existing files are intact. Free some "
            "disk space, and repeat the command to resume."
        ) from error
    finally:
        remove_path(temporary_path)


def _replace_file(source: Path, destination: Path, rename_if_locked: bool) -> None:
    try:
        source.replace(destination)
    except PermissionError as error:
        if not destination.is_file():
            raise
        problem = f"{destination} is open in another program or write-protected"
        if not rename_if_locked:
            raise FileLockedError(f"{problem}. Close it, and repeat the command.") from error
        candidates = (
            destination.with_name(append_suffix(destination.stem, f"-{number}{destination.suffix}"))
            for number in itertools.count(2)
        )
        renamed = source.rename(next(path for path in candidates if not path.exists()))
        logger.warning(f"{problem}, so the new version is {renamed.name}.")


def append_suffix(stem: str, suffix: str) -> str:
    """Return `stem + suffix`. A file name over MAX_NAME_BYTES is truncated and gets a hash."""
    directory, slash, name = stem.rpartition("/")
    if len(os.fsencode(name + suffix)) > MAX_NAME_BYTES:
        suffix = f"-{compute_fingerprint(name)}{suffix}"
        while name and len(os.fsencode(name + suffix)) > MAX_NAME_BYTES:
            name = name[:-1]
    return directory + slash + name + suffix


def remove_temporary_files(directory: Path) -> None:
    """Remove a killed command's temporary files. No other process may be writing to `directory`."""
    for temporary_path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_file_header(path: Path, length: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(length)


def write_json(path: Path, value: Any, durable: bool = False) -> None:
    with write_atomically(path, durable) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(path, error) from error


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows`, escaping any text that a spreadsheet would evaluate as a formula."""

    def format_cell(value: Any) -> str:
        if not isinstance(value, str):
            return f"{value:.9g}"
        value = escape_surrogates(value)
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value

    with (
        write_atomically(path, durable=True, rename_if_locked=False) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        lines = [keys, *([row.get(key, "") for key in keys] for row in rows)]
        csv.writer(file).writerows(map(format_cell, line) for line in lines)


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Return fields from JSON with their lists converted to tuples."""
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the numbered lines of a hand-written file, without blank lines and `# comments`.

    A line such as `#2 bolt` may be a name or a comment, so it is returned for the caller to decide.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    lines = (line.strip(" \t\xa0,;") for line in unicodedata.normalize("NFC", text).splitlines())
    return [
        (line_number, line)
        for line_number, line in enumerate(lines, 1)
        if not re.fullmatch(r"(#(\W.*)?)?", line)
    ]


def get_cache_root() -> Path:
    root = os.environ.get("OMNI_TF_CACHE") or platformdirs.user_cache_dir("omni-tf")
    return Path(root).expanduser().absolute()


def ensure_cached_directory(name: str, version: object, build: Callable[[Path], None]) -> Path:
    """Return a cache directory that `build` fills once. A new `version` replaces the old one."""
    directory = get_cache_root() / name / compute_fingerprint(version)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(get_cache_root() / f"{name}.lock"):
        if not directory.exists():
            remove_path(directory.parent)
            with write_atomically(directory) as temporary_path:
                temporary_path.mkdir()
                build(temporary_path)
    return directory
