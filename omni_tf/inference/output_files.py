"""The input files of `predict`, and output names that do not collide with other files."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from omni_tf.datasets.dataset import MASK_DIRECTORY_PATTERN, list_image_files
from omni_tf.datasets.external_masks import PREDICTION_MANIFEST
from omni_tf.runtime.messages import UserError, format_truncated_list

OVERLAY_SUFFIX, CONFIDENCE_SUFFIX = "_overlay.jpg", "_confidence.png"


def assign_output_stems(images: Sequence[Path], existing_stems: dict[str, Path]) -> list[str]:
    """Return an output stem for each image that is unique even on a case-insensitive disk.

    A stem is relative to the images' common directory. `existing_stems` maps the stems that
    previous commands assigned to their images.
    """
    names = _strip_common_directory(images)
    stem_counts = Counter(_normalize_name(name.with_suffix("").as_posix()) for name in names)
    previous = {image: stem for stem, image in existing_stems.items()}

    def get_output_names(stem: str) -> set[str]:
        suffixes = ".png", ".json", OVERLAY_SUFFIX, CONFIDENCE_SUFFIX
        return {_normalize_name(stem + suffix) for suffix in suffixes}

    used = {PREDICTION_MANIFEST}.union(*map(get_output_names, existing_stems))
    stems = []
    for image, name in zip(images, names, strict=True):
        stem = name.with_suffix("").as_posix()
        stem = base_stem = stem if stem_counts[_normalize_name(stem)] == 1 else name.as_posix()
        counter = 1
        while image not in previous and get_output_names(stem) & used:
            counter += 1
            stem = f"{base_stem}-{counter}"
        stems.append(previous.get(image, stem))
        used |= get_output_names(stems[-1])
    return stems


def _strip_common_directory(images: Sequence[PurePath]) -> list[PurePosixPath]:
    """Return relative paths. With several Windows drives, each drive becomes a directory."""
    paths_by_anchor = defaultdict(list)
    for image in images:
        paths_by_anchor[image.anchor].append(image)
    names: dict[PurePath, PurePosixPath] = {}
    for anchor, paths in paths_by_anchor.items():
        directories = ["/".join(path.parent.parts[1:]) for path in paths]
        depth = 1 + len(PurePosixPath(posixpath.commonpath(directories)).parts)
        drive = re.sub(r"\W+", "_", anchor).strip("_") if len(paths_by_anchor) > 1 else ""
        names |= {path: PurePosixPath(drive, *path.parts[depth:]) for path in paths}
    return [names[image] for image in images]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def list_previous_outputs(directory: Path, manifest: Mapping[str, Any] | None) -> set[Path]:
    """Return the paths that `manifest`, the content of predictions.json, lists."""
    names = [*manifest["predictions"], *manifest["extras"]] if manifest else []
    return {directory / name for name in names}


def collect_input_images(
    arguments: Sequence[str | Path], previous_outputs: set[Path]
) -> list[Path]:
    """Return each image once, without the masks and `previous_outputs` inside directories."""
    images = []
    for argument in arguments:
        path = Path(argument)
        if path.is_dir():
            names = list_image_files(path, MASK_DIRECTORY_PATTERN)
            paths = [path.resolve() / name for name in names]
            if not (paths := [image for image in paths if image not in previous_outputs]):
                raise UserError(f"{argument} holds no images.")
            images += paths
        elif path.is_file():
            images.append(path.parent.resolve() / path.name)
        else:
            problem = "is not a file" if path.exists() else "does not exist"
            raise UserError(f"{argument} {problem}.")
    return list(dict.fromkeys(images))


def validate_output_paths(
    outputs: Sequence[Path], images: Sequence[Path], previous_outputs: set[Path]
) -> None:
    existing = [path for path in outputs if path.exists()]
    inputs = {_get_file_id(image) for image in images if image.exists()} if existing else set()
    conflicts = [p for p in existing if p not in previous_outputs or _get_file_id(p) in inputs]
    if conflicts:
        raise UserError(
            f"That would overwrite {format_truncated_list(conflicts, 3)}, which is an input or "
            "not a previous prediction. Use another --out."
        )


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and the inode, which are the same for all paths to a file."""
    status = path.stat()
    return status.st_dev, status.st_ino
