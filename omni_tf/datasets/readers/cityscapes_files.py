"""Locate the Cityscapes downloads, zipped or unpacked."""

import os
import re
import zipfile
from collections import defaultdict
from pathlib import Path

from omni_tf.datasets.dataset import list_image_files
from omni_tf.runtime.files import ZIP_ERRORS
from omni_tf.runtime.messages import UserError

ENVIRONMENT_VARIABLE = "CITYSCAPES_DATASET"
DOWNLOAD_INSTRUCTIONS = (
    "Register at https://www.cityscapes-dataset.com/downloads/ and download "
    "leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip; for the unlabeled images also "
    "leftImg8bit_trainextra.zip, and for their coarse masks gtCoarse.zip. Put them, zipped or "
    f"unpacked, in one directory, and set {ENVIRONMENT_VARIABLE} to it."
)
FILE_PATTERN = re.compile(
    r"(?:^|/)(?P<split>train|val|test|train_extra)/[^/]+/(?P<frame>[^/.]+_\d+_\d+)_"
    r"(?P<kind>leftImg8bit|gt(?:Fine|Coarse)_(?:label|instance)Ids)\.png$"
)

File = Path | zipfile.Path
Frames = dict[str, dict[str, File]]  # by frame, then by kind, such as gtFine_labelIds


def find_download_directory(manual_dir: Path) -> Path:
    """Return `manual_dir` if it contains the downloads, or else $CITYSCAPES_DATASET."""
    directories = [manual_dir.expanduser()]
    if configured_path := os.environ.get(ENVIRONMENT_VARIABLE):
        directories.append(Path(configured_path).expanduser())
    for directory in directories:
        if _list_downloads(directory):
            return directory
    searched_paths = " or ".join(map(str, directories))
    raise UserError(f"There are no Cityscapes files in {searched_paths}. {DOWNLOAD_INSTRUCTIONS}")


def _list_downloads(directory: Path) -> list[Path]:
    patterns = "leftImg8bit*", "gtFine*", "gtCoarse*"
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return sorted(path for path in paths if path.is_dir() or path.suffix == ".zip")


def list_source_files(directory: Path) -> list[Path]:
    """Return the zip and PNG files that the dataset is built from."""
    files: list[Path] = []
    for path in _list_downloads(directory):
        nested_files = (path / name for name in list_image_files(path) if FILE_PATTERN.search(name))
        files += nested_files if path.is_dir() else [path]
    return files


def find_frames(directory: Path) -> dict[str, Frames]:
    """Return the frames by split. An unpacked file takes precedence over its zip member."""
    splits: dict[str, Frames] = defaultdict(lambda: defaultdict(dict))
    for path in sorted(list_source_files(directory), key=lambda path: path.suffix != ".zip"):
        files = _list_zip_members(path) if path.suffix == ".zip" else {path.as_posix(): path}
        for name, file in files.items():
            if match := FILE_PATTERN.search(name):
                splits[match["split"]][match["frame"]][match["kind"]] = file

    train_kinds = {kind for frame in splits["train"].values() for kind in frame}
    if not train_kinds >= {"leftImg8bit", "gtFine_labelIds"}:
        raise UserError(
            f"{directory} lacks the training images or their fine masks. {DOWNLOAD_INSTRUCTIONS}"
        )
    return {
        split: frames
        for split, frames in splits.items()
        if any("leftImg8bit" in frame for frame in frames.values())
    }


def _list_zip_members(path: Path) -> dict[str, File]:
    try:
        root = zipfile.Path(path)
    except ZIP_ERRORS:
        raise UserError(f"{path} is truncated or damaged. Download it again.") from None
    return {name: root / name for name in root.root.namelist()}
