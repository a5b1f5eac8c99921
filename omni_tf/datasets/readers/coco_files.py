"""Locate COCO JSON files, and resolve the paths and splits of annotated images."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omni_tf.datasets.dataset import Dataset, Example, list_image_files
from omni_tf.datasets.name_lookup import NameIndex
from omni_tf.datasets.readers.split_names import infer_roles
from omni_tf.runtime.files import read_file_header
from omni_tf.runtime.messages import format_truncated_list

FALLBACK_PATTERNS = ("annotations/*.json", "*.json", "*/*.json", "*/*/*.json")
SNIFFED_BYTES = 1 << 16
PARSE_ERRORS = (KeyError, TypeError, ValueError, IndexError, OverflowError, AttributeError)


def find_coco_files(root: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the COCO files of the first glob pattern that matches any."""
    for pattern in *patterns, *FALLBACK_PATTERNS:
        paths = (path for path in sorted(root.glob(pattern)) if _is_visible(path, root))
        if files := list(filter(_is_coco_file, paths)):
            return files
    return []


def _is_visible(path: Path, root: Path) -> bool:
    return path.is_file() and not any(part[0] == "." for part in path.relative_to(root).parts)


def _is_coco_file(path: Path) -> bool:
    """Return whether the file's first bytes contain a COCO key; it may be too large to parse."""
    prefix = read_file_header(path, SNIFFED_BYTES)
    # A short file with only `categories` is a class list, such as Label Studio's notes.json.
    keys = b"images|annotations" + b"|categories|licenses" * (len(prefix) == SNIFFED_BYTES)
    return bool(re.match(rb'(?s)[^\[{]*\{.*?"(%b)"\s*:\s*\[' % keys, prefix))


def list_images(root: Path) -> list[str]:
    """Return the image files, without the arrays that Ultralytics caches beside them."""
    return [name for name in list_image_files(root) if not name.lower().endswith(".npy")]


class ImageResolver:
    """Resolves image names in annotation files. Mismatches are added to `dataset.problems`."""

    def __init__(self, dataset: Dataset, files: Sequence[Path], has_sidecars: bool = False) -> None:
        """Index the dataset's images. If `has_sidecars`, each of `files` annotates one image."""
        self.dataset, self.root, self.has_sidecars = dataset, dataset.root, has_sidecars
        self.names = names = list_images(self.root)
        self.index = NameIndex(Example(name, self.root / name) for name in names)
        directories = {name.rpartition("/")[0] for name in names}
        directories.update(map(self._get_annotation_location, files))
        self.roles = infer_roles(directories, dataset.notes)
        self.annotation_files: dict[Path, Path] = {}

    def find_images(self, name: str, file: Path) -> list[str]:
        """Return the best matches for an image that `file` lists."""
        path = file.relative_to(self.root)
        name = name.replace("\\", "/")
        sibling_path = posixpath.normpath(f"{path.parent.as_posix()}/{name}")
        if sibling_path in self.index.find_by_path(sibling_path):
            return [sibling_path]
        matches = self.index.find_by_path(name)
        nested = {match for match in matches if match.startswith(f"{path.parent.as_posix()}/")}
        return _select_nearest_images(nested or matches, path)

    def get_role(self, file: Path) -> str:
        """Return the split that the path of an annotation file gives."""
        return self.roles[self._get_annotation_location(file)]

    def register_image(self, name: str, file: Path) -> tuple[str, Path] | None:
        """Return the split and the path of an image that `file` lists."""
        matches = self.find_images(name, file)
        if len(matches) != 1:
            problem = (
                f"could be {format_truncated_list(matches)}"
                if matches
                else f"is not in {self.root}"
            )
            self.dataset.problems.append(f"{file} lists {name}, which {problem}.")
        elif (image := self.root / matches[0]) in self.annotation_files:
            self.dataset.problems.append(
                f"{image} is listed twice: {self.annotation_files[image]} and {file}."
            )
        else:
            self.annotation_files[image] = file
            role = self.get_role(file)
            if role == "train":
                role = self.roles[self._to_relative_path(image.parent)]
            return role, image
        return None

    def add_unlisted_images(self) -> None:
        """Add unlisted images from the listed images' directories and from sibling splits."""
        directories = {self._to_relative_path(image.parent) for image in self.annotation_files}
        parents = {directory.rpartition("/")[0] for directory in directories}
        roles = {self.roles[directory] for directory in directories}
        for name in self.names:
            directory, image = name.rpartition("/")[0], self.root / name
            role = self.roles[directory]
            is_split = role not in {"train", *roles} and directory.rpartition("/")[0] in parents
            if (directory in directories or is_split) and image not in self.annotation_files:
                self.dataset.add_example(role, image, None)

    def _get_annotation_location(self, file: Path) -> str:
        """Return the path that determines the split. A sidecar's stem is not part of it."""
        is_sidecar = self.has_sidecars or self.index.find_by_path(file.stem)
        return self._to_relative_path(file.parent if is_sidecar else file.with_suffix(""))

    def _to_relative_path(self, path: Path) -> str:
        return "/".join(path.relative_to(self.root).parts)


def require_unique_ids(document: dict[str, Any]) -> None:
    """Raise ValueError if two images or two categories have the same id."""
    for kind, key in ("images", "file_name"), ("categories", "name"):
        name_by_id: dict[Any, Any] = {}
        for entry in document.get(kind, []):
            first_name = name_by_id.setdefault(entry["id"], entry[key])
            if first_name != entry[key]:
                raise ValueError(
                    f"{first_name} and {entry[key]} share the id {entry['id']}, as happens "
                    "when files are merged. Give each a unique id"
                )


def _split_words(path: Path | str) -> set[str]:
    return set(re.findall("[a-z]+", str(path).lower()))


def _select_nearest_images(images: set[str], file: Path) -> list[str]:
    """Return the `images` whose directory has the most words in common with `file`."""
    common_word_counts = {
        image: len(_split_words(Path(image).parent) & _split_words(file)) for image in images
    }
    return sorted(
        image for image in images if common_word_counts[image] == max(common_word_counts.values())
    )
